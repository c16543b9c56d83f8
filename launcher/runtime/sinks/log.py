"""The sink that prints metrics to rank 0's log."""

import time

from launcher.runs import files, metrics
from launcher.runtime.sinks import Sink


class LogSink(Sink):
    def metrics(self, record: files.Record) -> None:
        print_with_time(metrics.format_record(record))


def print_with_time(message: str) -> None:
    """Print a line to this rank's log, after the time of day."""
    print(time.strftime("%H:%M:%S"), message, flush=True)
