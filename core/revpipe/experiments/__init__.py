"""The three experiments, and the run folders that they write."""
