"""The built-in trainer: it puts a job's task, model and data together on one rank, to train, evaluate or export."""
