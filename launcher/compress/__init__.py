"""Making a trained model smaller: pruning its channels, and quantizing it."""
