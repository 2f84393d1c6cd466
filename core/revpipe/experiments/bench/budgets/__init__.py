"""Speed against budget: `auto` beside the best peer that fits, from our least memory to all stored."""
