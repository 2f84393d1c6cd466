"""Data sets and their batches. They know nothing of pipelines."""
