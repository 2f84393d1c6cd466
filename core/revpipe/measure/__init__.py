"""Memory, time, activation error and traces."""
