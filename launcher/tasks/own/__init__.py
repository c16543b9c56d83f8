"""The adapter for a task that the user wrote, as docs/own-task.md describes it."""
