"""Runs a plan on a batch. `step.py` follows one step from top to bottom."""
