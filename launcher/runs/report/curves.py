"""Drawing line charts as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.runs.report.markup import Markup, tag
from launcher.runs.report.series import Point

# The size of a chart and its four margins, in SVG units.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 210, 48, 14, 8, 36


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    points: Sequence[Point]
    last: float  # the latest value, which the last point may have averaged with others


def _axis_ticks(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that cover the range from `low` to `high`."""
    if math.isclose(low, high, abs_tol=1e-150):
        margin = abs(low) / 10 if abs(low) > 1e-150 else 0.1
        low, high = low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 5.001)
    return [number * step for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def line_chart(title: str, x_label: str, curves: Sequence[Curve]) -> Markup:
    xs, ys = zip(*(point for curve in curves for point in curve.points), strict=True)
    x_ticks, y_ticks = _axis_ticks(min(xs), max(xs)), _axis_ticks(min(ys), max(ys))

    def to_svg(x: float, y: float) -> Point:
        right, up = (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(LEFT + right * (WIDTH - LEFT - RIGHT), 1), round(HEIGHT - BOTTOM - up * (HEIGHT - BOTTOM - TOP), 1)

    parts = [tag("text", x_label, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 3, text_anchor="middle")]
    for x in x_ticks:
        parts.append(tag("text", _tick_label(x), x=to_svg(x, 0)[0], y=HEIGHT - BOTTOM + 16, text_anchor="middle"))
    for y in y_ticks:
        level = to_svg(0, y)[1]
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=level, y2=level))
        parts.append(tag("text", _tick_label(y), x=LEFT - 6, y=level + 4, text_anchor="end"))
    for curve in curves:
        coordinates = " ".join("{},{}".format(*to_svg(*point)) for point in curve.points)
        parts.append(tag("polyline", tag("title", curve.name), points=coordinates, stroke=curve.colour))
        x, y = to_svg(*curve.points[-1])
        tooltip = tag("title", f"{curve.name}: {curve.last:.4g}")
        parts.append(tag("circle", tooltip, cx=x, cy=y, r=3, fill=curve.colour))
    return tag("figure", tag("figcaption", title), tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img"))


def _tick_label(number: float) -> str:
    return f"{number / 1000:.5g}k" if 10**4 <= abs(number) < 10**7 else f"{number:.5g}"
