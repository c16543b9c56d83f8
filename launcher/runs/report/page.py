"""The sections of the report."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.metrics import POSITION, is_of_class
from launcher.runs.provenance import PROVENANCE
from launcher.runs.report.curves import Curve, Point, chart
from launcher.runs.report.markup import Markup, bar, key, table, tag
from launcher.runs.report.results import results
from launcher.runs.report.time_use import REPORTED_USES, AttemptUsage, attempt_usages, hours_by_use
from launcher.runs.state import Status
from launcher.spec.parse.units import format_roughly

# Paul Tol's colours, which stay apart for colour-blind readers.
COLOURS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#ccbb44", "#cc3311", "#999999", "#009988")
GOOD, STOPPED, BAD, QUEUED = "#228833", "#4477aa", "#cc3311", "#99999966"
OF_ENDINGS = {"completed": GOOD, "running": GOOD} | dict.fromkeys(
    ("time_limit", "preempted", "stopped", "cancelled"), STOPPED
)
OF_USES = dict(
    zip(
        REPORTED_USES,
        (GOOD, "#66ccee", "#4477aa", "#ee7733", "#aa3377", "#ccbb44", BAD, "#999999", "#009988"),
        strict=True,
    )
)


@dataclass(frozen=True)
class Entry:
    run: RunDirectory
    status: Status
    label: str
    colour: str
    usages: list[AttemptUsage]

    @property
    def key(self) -> Markup:
        return key(self.label, self.colour)


def page(runs: Sequence[RunDirectory], statuses: Sequence[Status]) -> str:
    names, entries = [status.name for status in statuses], []
    for run, status, colour in zip(runs, statuses, itertools.cycle(COLOURS), strict=False):
        folder = f"{run.path.parent.name}/{run.path.name}" if run.path.name.isdecimal() else run.path.name
        usages = attempt_usages(run, time.time() if status.state == "running" else None)
        entries.append(Entry(run, status, status.name if names.count(status.name) == 1 else folder, colour, usages))
    title = entries[0].label if len(entries) == 1 else f"{len(entries)} runs"
    style = tag("style", Markup(Path(__file__).with_name("style.css").read_text()))
    head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    sections = (
        part for section in (_runs, _curves, _results, _settings, _hours, _attempts) for part in section(entries)
    )
    body = tag("body", tag("h1", title), tag("p", time.strftime("As of %Y-%m-%d %H:%M %Z")), *sections)
    return f"<!doctype html>\n{tag('html', tag('head', head, tag('title', title), style), body, lang='en')}\n"


def _runs(entries: list[Entry]) -> Iterator[Markup]:
    def row(entry: Entry) -> list[object]:
        status, code = entry.status, files.read_record(entry.run.path / PROVENANCE)
        return [
            entry.key,
            status.state,
            f"{status.step} of {status.total_steps}" if status.total_steps else status.step or "",
            "" if status.best_score is None else f"{status.score} {status.best_score:.2f}",
            status.attempts,
            format_roughly(sum(usage.ended - usage.began for usage in entry.usages)),
            (code.get("commit") or "")[:10] + (" with changes" if code.get("changed") else ""),
        ]

    yield table(("run", "state", "step", "best", "attempts", "ran for", "commit"), map(row, entries))


def _curves(entries: list[Entry]) -> Iterator[Markup]:
    def is_number(value: object) -> bool:
        return isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)

    records = [files.read_records(entry.run.metrics) for entry in entries]
    # By epoch if possible, so that runs with different batches can be compared.
    across = "epoch" if all("epoch" in record for own in records for record in own) else "step"
    charts: dict[str, list[Curve]] = {}
    for entry, own in zip(entries, records, strict=True):
        points: dict[str, list[Point]] = {}
        for record in own:
            for name, value in record.items():
                is_curve = name not in (*POSITION, "samples") and not is_of_class(name)
                if is_curve and is_number(value) and is_number(record.get(across)):
                    points.setdefault(f"{record.get('split', '')} {name}", []).append((record[across], value))
        for title, line in points.items():
            charts.setdefault(title, []).append(Curve(entry.label, entry.colour, line))
    if charts:
        yield tag("h2", "Curves")
        order = sorted(charts, key=lambda title: not title.startswith("val"))
        yield tag("div", *(chart(title, across, charts[title]) for title in order), class_="charts")


def _results(entries: list[Entry]) -> Iterator[Markup]:
    return results([(entry.key, entry.run) for entry in entries])


def _settings(entries: list[Entry]) -> Iterator[Markup]:
    jobs = [entry.run.job().flat() for entry in entries]
    for job in jobs:
        for name in [name for name, value in job.items() if isinstance(value, dict)]:
            job.update({f"{name}.{inner}": value for inner, value in job.pop(name).items()})
    names = dict.fromkeys(name for job in jobs for name in job if name != "name")
    if differing := [name for name in names if any(job.get(name) != jobs[0].get(name) for job in jobs)]:
        yield tag("h2", "Settings that differ")
        values = ([job.get(name) for name in differing] for job in jobs)
        rows = ([entry.key, *("" if v is None else v for v in own)] for entry, own in zip(entries, values, strict=True))
        yield table(("run", *differing), rows)


def _hours(entries: list[Entry]) -> Iterator[Markup]:
    ledgers = [(entry, *hours_by_use(entry.usages)) for entry in entries]
    uses, shares, rows = [use for use in REPORTED_USES if any(use in hours for *_, hours in ledgers)], [], []
    for entry, unit, hours in ledgers:
        total = sum(hours.values())
        starts = itertools.accumulate(hours.values(), initial=0.0)
        parts = zip(starts, hours.items(), strict=False)
        picture = bar((start / total, spent / total, OF_USES[use], use) for start, (use, spent) in parts)
        figures = (_hours_as_text(hours[use]) if use in hours else "" for use in uses)
        shares.append([entry.key, picture, f"{_hours_as_text(total)} {unit}"])
        rows.append([entry.key, *figures])
    if uses:
        yield tag("h2", "Where the hours went")
        yield table(("run", "shares", "total"), shares)
        yield table(("run", *(key(use, OF_USES[use]) for use in uses)), rows)
        yield tag(
            "p", "Repeated: steps that a later attempt did again. Other: hangs, and starting and ending the ranks."
        )


def _hours_as_text(hours: float) -> str:
    return f"{hours:.0f}" if hours >= 100 else f"{hours:.1f}" if hours >= 1 else f"{hours:.4f}"


def _attempts(entries: list[Entry]) -> Iterator[Markup]:
    rows = []
    for entry in (entry for entry in entries if entry.usages):
        start = entry.usages[0].queued or entry.usages[0].began
        span = max(entry.usages[-1].ended - start, 1e-3)
        for usage in entry.usages:
            queued, ran = usage.queued or usage.began, usage.ended - usage.began
            parts = [
                (
                    (queued - start) / span,
                    (usage.began - queued) / span,
                    QUEUED,
                    f"waited {format_roughly(usage.began - queued)}",
                ),
                ((usage.began - start) / span, ran / span, OF_ENDINGS.get(str(usage.cause), BAD), usage.evidence),
            ]
            steps = " to ".join(str(usage.progress[name]) for name in ("first_step", "step") if name in usage.progress)
            hosts = usage.hosts[0] + (f" +{len(usage.hosts) - 1}" if usage.hosts[1:] else "")
            nodes = tag("span", hosts, title=" ".join([*usage.hosts, usage.image or ""]))
            ending = usage.evidence if usage.evidence and usage.cause not in OF_ENDINGS else usage.cause or "unknown"
            began = time.strftime("%m-%d %H:%M", time.localtime(usage.began))
            rows.append(
                [
                    entry.key if usage is entry.usages[0] else "",
                    usage.number,
                    bar(parts),
                    began,
                    format_roughly(ran),
                    steps,
                    nodes,
                    ending,
                ]
            )
    if rows:
        yield tag("h2", "Attempts")
        yield table(("run", "", "timeline, with waiting in grey", "began", "ran for", "steps", "nodes", "end"), rows)
