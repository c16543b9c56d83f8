from pathlib import Path

from launcher.runs import files


def test_a_half_written_line_is_skipped_and_later_records_are_read():
    path = Path("log.jsonl")
    path.write_bytes(b'{"step": 1}\n{"step": 2, "lo')
    assert files.read_records(path) == [{"step": 1}]
    files.append_record(path, {"step": 3, "loss": float("inf")})
    assert files.read_records(path) == [{"step": 1}, {"step": 3, "loss": None}]


def test_a_tail_gives_each_whole_line_once():
    path = Path("log")
    tail = files.Tail(path)
    assert tail.new_lines() == []
    path.write_bytes(b"one\ntw")
    assert tail.new_lines() == [b"one"]
    path.write_bytes(b"one\ntwo\n")
    assert (tail.new_lines(), tail.new_lines()) == ([b"two"], [])


def test_a_tail_keeps_little_of_a_flood_but_loses_no_record():
    path, record = Path("log"), b'{"rank": 1}'
    path.write_bytes(
        b"noise\n" * 10**6 + record + b"\n" + b"#" * 3 * files.MAX_LINE_BYTES + record + b"\n" + b"x\n" * 10**6
    )
    lines = files.Tail(path).new_lines()
    assert len(lines) < 10**5 and len(lines[-1]) < 2 * files.MAX_LINE_BYTES
    assert lines[-2] == record and lines[-1].endswith(record)
