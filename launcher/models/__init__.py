"""Building models and reading their weights."""
