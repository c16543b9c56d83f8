"""Packs, which hold a data set in a few large files: writing, reading and staging them."""
