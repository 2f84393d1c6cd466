"""Reversible blocks and their stream arithmetic. Nothing here knows of ranks."""
