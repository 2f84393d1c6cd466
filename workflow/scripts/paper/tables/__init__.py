"""One module a table. `rows(tables, config)` gives its cells as text."""
