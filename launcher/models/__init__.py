"""Building models, changing their layers, and loading their weights."""
