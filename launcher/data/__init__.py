"""The data pipeline, from files on disk to batches on the device."""
