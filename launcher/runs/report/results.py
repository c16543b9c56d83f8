"""A run's results beyond its curves: what compression saved, scores by class, and drawn predictions."""

import base64
from collections.abc import Iterator, Sequence

from launcher.runs import metrics
from launcher.runs.directory import RunDirectory
from launcher.runs.report.compression import comparison
from launcher.runs.report.markup import Markup, table, tag

PICTURES = 4
Labelled = Sequence[tuple[Markup, RunDirectory]]


def results(runs: Labelled) -> Iterator[Markup]:
    yield from _compression(runs)
    yield from _by_class(runs)
    yield from _predictions(runs)


def _compression(runs: Labelled) -> Iterator[Markup]:
    tables = [(key, rows) for key, run in runs if (rows := comparison(run))]
    if tables:
        yield tag("h2", "Compression")
    for key, (header, *rows) in tables:
        yield table((key, *header[1:]), rows)


def _by_class(runs: Labelled) -> Iterator[Markup]:
    columns = [(key, own) for key, run in runs if (own := metrics.by_class(metrics.latest(run).get("val", {})))]
    if names := dict.fromkeys(name for _, scores in columns for name in scores):
        yield tag("h2", "IoU by class, at the last validation")
        yield table(("run", *names), ([key, *(scores.get(name, "") for name in names)] for key, scores in columns))


def _predictions(runs: Labelled) -> Iterator[Markup]:
    drawn = [(key, files) for key, run in runs if (files := sorted(run.predictions.glob("[!.]*.jpg")))]
    if drawn:
        yield tag("h2", "Predictions, at the last validation")
    for key, files in drawn:
        pictures = (
            tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}", alt=file.stem)
            for file in files[:: -(-len(files) // PICTURES)]
        )
        yield tag("p", key)
        yield tag("div", *pictures, class_="pictures")
