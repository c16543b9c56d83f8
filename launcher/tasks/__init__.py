"""The tasks that the trainer can learn. Each has a folder with its data, model, loss and scoring."""
