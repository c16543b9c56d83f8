"""Starting, watching and stopping ranks. Nothing here imports torch."""
