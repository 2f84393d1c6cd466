"""The workflow's own code: configuration, launches, tidy tables, figures and tables."""
