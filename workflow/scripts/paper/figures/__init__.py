"""One module a figure. `draw(figure, tables)` fills a figure of `SIZE` inches from tidy tables."""
