"""Line charts, as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from launcher.runs.report.markup import Markup, tag

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 210, 48, 14, 8, 36
MAX_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    points: Sequence[Point]


def thinned(points: Sequence[Point]) -> list[Point]:
    """The means of neighbours, so that a long run makes no larger a page."""
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that take in both ends."""
    if math.isclose(low, high):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5.001)
    return [number * step for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def chart(title: str, across: str, curves: Sequence[Curve]) -> Markup:
    lines = [(curve, thinned(curve.points)) for curve in curves]
    xs, ys = (
        ticks(min(values), max(values)) for values in zip(*(p for _, points in lines for p in points), strict=True)
    )

    def at(x: float, y: float) -> Point:
        right, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return round(LEFT + right * (WIDTH - LEFT - RIGHT), 1), round(HEIGHT - BOTTOM - up * (HEIGHT - BOTTOM - TOP), 1)

    parts = [tag("text", across, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 3, text_anchor="middle")]
    for x in xs:
        parts.append(tag("text", _label(x), x=at(x, ys[0])[0], y=HEIGHT - BOTTOM + 16, text_anchor="middle"))
    for y in ys:
        level = at(xs[0], y)[1]
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=level, y2=level))
        parts.append(tag("text", _label(y), x=LEFT - 6, y=level + 4, text_anchor="end"))
    for curve, points in lines:
        drawn, (x, y) = " ".join("{},{}".format(*at(*point)) for point in points), at(*points[-1])
        parts.append(tag("polyline", tag("title", curve.name), points=drawn, stroke=curve.colour))
        parts.append(
            tag("circle", tag("title", f"{curve.name}: {curve.points[-1][1]:.4g}"), cx=x, cy=y, r=3, fill=curve.colour)
        )
    return tag("figure", tag("figcaption", title), tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img"))


def _label(number: float) -> str:
    return f"{number / 1000:.5g}k" if 10**4 <= abs(number) < 10**7 else f"{number:.5g}"
