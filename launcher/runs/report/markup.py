"""HTML in which text is escaped unless it was made here."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    pass


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """`class_` is `class`, and `text_anchor` is `text-anchor`."""
    given = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(item if isinstance(item, Markup) else escape(str(item)) for item in content)
    return Markup(f"<{name}{given}>{inner}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body), class_="scroll")


def key(text: str, colour: str) -> Markup:
    """An entry of a legend."""
    return tag("span", tag("i", style=f"background:{colour}"), text, class_="key")


def bar(parts: Iterable[tuple[float, float, str, str]]) -> Markup:
    """Of parts with a start and a width between 0 and 1, a colour and a title."""
    spans = (
        tag("span", style=f"left:{start:.2%};width:{width:.2%};background:{colour}", title=title)
        for start, width, colour, title in parts
    )
    return tag("div", *spans, class_="bar")
