"""Everything that passes between ranks, and what happens when one of them fails."""
