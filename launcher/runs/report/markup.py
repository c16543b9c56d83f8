"""Building HTML. Every string is escaped, unless it is `Markup`."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """A string that is already HTML, so `tag` does not escape it."""


def tag(name: str, /, *content: object, **attributes: object) -> Markup:
    """Return an HTML element. In the names of attributes, `class_` means `class` and `text_anchor` `text-anchor`."""
    pairs = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(item if isinstance(item, Markup) else escape(str(item)) for item in content)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body), class_="scroll")


def legend_entry(text: str, colour: str) -> Markup:
    """Return `text` with a swatch of `colour` in front of it."""
    return tag("span", tag("i", style=f"background:{colour}"), text, class_="key")


def segmented_bar(segments: Iterable[tuple[float, float, str, str]]) -> Markup:
    """Return a horizontal bar. Each segment has a start and a width from 0 to 1, a colour and a tooltip."""
    spans = (
        tag("span", style=f"left:{start:.2%};width:{width:.2%};background:{colour}", title=title)
        for start, width, colour, title in segments
    )
    return tag("div", *spans, class_="bar")
