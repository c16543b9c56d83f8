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
