import random
from pathlib import Path

from launcher.runs import log_reader


def test_any_log_is_read_as_tail_and_sed_would(monkeypatch):
    monkeypatch.setattr(log_reader, "CHUNK_BYTES", 7)
    rng, path = random.Random(0), Path("log")
    for _ in range(300):
        lines = [b"x\xff" * rng.randrange(8) + b"\n" for _ in range(rng.randrange(12))]
        path.write_bytes(b"".join(lines))
        count = rng.choice([None, *range(14)])
        reader = log_reader.LogReader(path, b"> ", count)
        kept = lines if count is None else lines[max(0, len(lines) - count) :]
        assert b"".join(reader.read_new(whole_lines=True)) == b"".join(b"> " + line for line in kept)
        with path.open("ab") as file:
            file.write(b"end")
        assert (
            not list(reader.read_new(whole_lines=True)) and b"".join(reader.read_new(whole_lines=False)) == b"> end\n"
        )
