"""Reading the file of class names that `data.classes` points to."""

from pathlib import Path

from launcher.errors import RequestError

MAX_BYTES = 16 * 2**20


def read_classes(path: Path) -> list[str]:
    """Return the class names that `path` lists, one per line. Blank lines and spaces around a name are ignored."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"data.classes: {path} is over {MAX_BYTES >> 20} MB. Is this the right file?")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise RequestError(f"data.classes: {path}: {error.strerror}. Give a file with a class per line.") from None
    except UnicodeDecodeError:
        raise RequestError(f"data.classes: {path} is not UTF-8 text. Save it as UTF-8.") from None
    first_line: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if (name := line.strip()) and first_line.setdefault(name, number) != number:
            raise RequestError(f"{path}:{number}: {name} is also on line {first_line[name]}. List each class once.")
    if not first_line:
        raise RequestError(f"data.classes: {path} is empty. List one class per line, or leave data.classes out.")
    return list(first_line)
