"""The benchmark beside the peers. It starts profiling runs and reads their folders."""
