"""Schedules as plain data. Nothing here imports torch."""
