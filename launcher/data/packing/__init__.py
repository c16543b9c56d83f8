"""`data pack`: from images as they are found to shards with an index."""
