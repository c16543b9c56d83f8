"""One HTML page about some runs, which needs no script and no network."""
