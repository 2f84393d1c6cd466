"""Cuts a model over ranks and runs a schedule on it."""
