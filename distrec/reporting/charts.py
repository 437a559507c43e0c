"""Chart layout. `templates/parts.html` renders the result as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 54, 470, 12, 196
MAX_X_LABELS = 10


@dataclass(frozen=True)
class DataPoint:
    x: float
    y: float
    tooltip: str


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    series: dict[str, list[DataPoint]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # 0 for a line chart.
    bar_width: float
    zero: float


def build_chart(
    title: str, axis: str, labels: Sequence[object], series: Mapping[str, Sequence[float | None]], bars: bool = False
) -> Chart:
    """Each series has one value per label. It may be shorter than `labels`, and None marks a missing value."""
    values = [value for each in series.values() for value in each if value is not None] + [0.0] * bars
    ticks = _compute_ticks(min(values, default=0), max(values, default=0))
    slot_width = (RIGHT - LEFT) / len(labels)
    width = min(48, 0.8 * slot_width / len(series)) * bars

    def to_x(index: int, series_index: float = (len(series) - 1) / 2) -> float:
        return round(LEFT + slot_width * (index + 0.5) + width * (series_index - (len(series) - 1) / 2), 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (BOTTOM - TOP), 1)

    points = {
        name: [
            DataPoint(to_x(index, series_index), to_y(value), f"{name}, {labels[index]}: {value:.4g}")
            for index, value in enumerate(each)
            if value is not None
        ]
        for series_index, (name, each) in enumerate(series.items())
    }
    x_ticks = [(to_x(index), str(label)) for index, label in enumerate(labels)][
        :: math.ceil(len(labels) / MAX_X_LABELS)
    ]
    return Chart(
        title, axis, points, x_ticks, [(to_y(tick), f"{tick:,.7g}") for tick in ticks], round(width, 1), to_y(0)
    )


def _compute_ticks(low: float, high: float) -> list[float]:
    """About five evenly spaced ticks that enclose a range."""
    # The range is at least 1% of the maximum, so variation below the labels' precision is drawn flat.
    raw_step = (max(high - low, abs(high) / 100) or 1) / 5
    unit = 10 ** math.floor(math.log10(raw_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= raw_step)
    first = math.floor(low / step)
    return [count * step for count in range(first, max(first + 1, math.ceil(high / step)) + 1)]
