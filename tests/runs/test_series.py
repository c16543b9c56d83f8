import pytest

from launcher.runs.report.series import MAX_POINTS, summarise


@pytest.mark.parametrize("count", [1, 299, 300, 301, 12_345])
def test_the_points_of_a_straight_line_lie_on_it_and_span_it(count):
    records = ({"split": "train", "step": step, "epoch": step / 8, "loss": 3 * step + 1} for step in range(count))
    series = summarise(records, limit=5).by_title["train loss"]
    points = series.points("step", MAX_POINTS)
    assert min(count, MAX_POINTS / 2) <= len(points) <= MAX_POINTS and len(series.points("step", 7)) <= 7
    assert [y for _, y in points] == pytest.approx([3 * x + 1 for x, _ in points])
    assert points[0][0] <= count / 100 and points[-1][0] >= 0.99 * count - 1 and series.last == 3 * count - 2
    assert series.has_epochs() and series.points("epoch", MAX_POINTS) == [(x / 8, y) for x, y in points]


def test_whatever_is_not_a_finite_number_is_skipped():
    values = [1, None, "2", [3], float("nan"), float("inf"), 10**400, 5]
    records = [{"step": step, "loss": value} for step, value in enumerate(values)] + [{"step": "x", "loss": 1}]
    series = summarise(records, limit=5).by_title[" loss"]
    assert series.points("step", 10) == [(0, 1), (7, 5)] and not series.has_epochs()
