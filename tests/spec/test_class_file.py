from pathlib import Path

import pytest

from launcher import RequestError
from launcher.spec.class_file import read_classes


def test_a_bom_crlf_and_blank_lines_change_no_label():
    Path("classes.txt").write_bytes("\ufeffbee \r\n\r\nsea lion\r\nant".encode())
    assert read_classes(Path("classes.txt")) == ["bee", "sea lion", "ant"]


def test_a_repeated_class_is_refused_with_both_lines():
    Path("classes.txt").write_text("ant\nbee\n\nant\n")
    with pytest.raises(RequestError, match=r"classes\.txt:4: ant is also on line 1"):
        read_classes(Path("classes.txt"))
