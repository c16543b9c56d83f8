"""The sink that writes the run's metrics.jsonl, from which the launcher's own commands read the metrics."""

from launcher.runs import files, metrics
from launcher.runtime.sinks import Sink


class MetricsFileSink(Sink):
    def begin(self, step: int, validation_pending: bool) -> None:
        metrics.drop_records_after(self.attempt.fenced_run, step, validation_pending)

    def metrics(self, record: files.Record) -> None:
        files.append_record(self.attempt.fenced_run.metrics, record)
