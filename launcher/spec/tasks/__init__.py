"""What can be known about each task without importing torch."""
