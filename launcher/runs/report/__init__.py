"""Reports on runs: time use, compression results, and an HTML page that needs no script and no network."""
