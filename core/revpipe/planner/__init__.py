"""Measures a model's layers once, and finds the fastest plan within a memory budget."""
