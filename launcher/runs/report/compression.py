"""The table of a run's `compression.json`: what pruning or quantizing saved, and how much score it cost."""

from launcher.runs import records
from launcher.runs.directory import RunDirectory

FORMAT = 1


def comparison_table(run: RunDirectory) -> list[list[str]]:
    """Return a header and rows that compare the model before and after compression, or [] if there is no result."""
    if not (record := records.read_optional(run.compression, records.COMPRESSION, FORMAT)):
        return []
    measures = {
        "parameters": ("parameters, M", 1e6),
        "flops": ("GFLOPs", 1e9),
        "bytes": ("size of the .pt2, MB", 1e6),
        "latency_ms": ("CPU latency, ms", 1),
        "batched_ms": (f"ms a sample, in batches of {record['batch']}", 1),
    }
    before, after = record["before"], record["after"]
    rows = [["", "before", "after", "change"]]
    for key, (title, unit) in measures.items():
        change = f"{after[key] / before[key] - 1:+.1%}" if before[key] else ""
        rows.append([title, f"{before[key] / unit:.4g}", f"{after[key] / unit:.4g}", change])
    change = f"{after['score'] - before['score']:+.2f}"
    return [*rows, [record["score"], f"{before['score']:.2f}", f"{after['score']:.2f}", change]]


def format_table(rows: list[list[str]]) -> list[str]:
    """Return the rows of a table as lines of text with aligned columns."""
    width = max((len(row[0]) for row in rows), default=0)
    return [f"{title:{width}}" + "".join(f"{cell:>10}" for cell in cells) for title, *cells in rows]
