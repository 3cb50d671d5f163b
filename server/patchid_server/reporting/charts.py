"""Line charts for the HTML report, as SVG coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import NormalDist
from typing import NamedTuple

from patchid_server.reporting.results import Results

WIDTH_PIXELS, HEIGHT_PIXELS = 280, 220
# Okabe and Ito's palette is safe for colour-blind readers. The dash patterns work in greyscale.
COLORS = "#0072b2", "#000000", "#d55e00", "#009e73", "#cc79a7", "#b07d00", "#3a9bd5"
DASH_PATTERNS = (
    *("none", "2 4", "10 4", "10 3 2 3", "5 4"),
    *("16 3", "10 3 2 3 2 3", "2 3 2 8", "18 8"),
)
MAX_EER_MARGIN = 0.08
"""How far a cost chart's y-axis may extend above the federated and the centralized EER."""

type Points = Sequence[tuple[float, float]]


class LineStyle(NamedTuple):
    color: str
    dash_pattern: str


@dataclass(frozen=True)
class Axis:
    """A chart axis.

    Attributes:
        ticks: Ascending tick values. The first and the last are the axis limits.
        transform: The scale function, such as `math.log10`.
        max_value: The largest value that is passed to `transform`.
    """

    title: str
    ticks: Sequence[float]
    transform: Callable[[float], float]
    format_tick: Callable[[float], str]
    max_value: float = math.inf

    def normalize_value(self, value: float) -> float:
        """Map `value` to its position: 0 at the lower limit, and 1 at the upper limit."""
        start, end = self.transform(self.ticks[0]), self.transform(self.ticks[-1])
        # Values above the upper limit are not clamped to it, so that the SVG viewport clips them.
        position = self.transform(min(max(value, self.ticks[0]), self.max_value))
        return (position - start) / (end - start)


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    lines: Mapping[str, Points]

    @property
    def out_of_range_lines(self) -> dict[str, float]:
        """The final y value of each line that lies entirely above the y-axis limit."""
        return {
            name: points[-1][1]
            for name, points in self.lines.items()
            if min(y for _, y in points) > self.y_axis.ticks[-1]
        }

    def to_pixel_x(self, value: float) -> float:
        return round(WIDTH_PIXELS * self.x_axis.normalize_value(value), 1)

    def to_pixel_y(self, value: float) -> float:
        return round(HEIGHT_PIXELS * (1 - self.y_axis.normalize_value(value)), 1)

    def format_polyline(self, name: str) -> str:
        """Return the `points` attribute of the SVG polyline for the line `name`."""
        return " ".join(f"{self.to_pixel_x(x)},{self.to_pixel_y(y)}" for x, y in self.lines[name])


def assign_line_styles(results: Results) -> dict[str, LineStyle]:
    """Return the line style of each method."""
    styles = map(LineStyle, cycle(COLORS), cycle(DASH_PATTERNS))
    return dict(zip(results.methods, styles, strict=False))


def build_det_charts(results: Results) -> list[Chart]:
    """Build detection error trade-off (DET) charts on the conventional normal-deviate axes."""
    curves = {name: method.det for name, method in results.methods.items() if method.det}
    if not curves:
        return []
    ticks = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
    x_axis, y_axis = (
        Axis(title, ticks, NormalDist().inv_cdf, lambda rate: f"{100 * rate:g}", 0.999)
        for title in ("APCER of the worst species, %", "BPCER, %")
    )
    return [
        Chart(title, x_axis, y_axis, {name: curve[level] for name, curve in curves.items()})
        for level, title in (
            ("document", "Documents: lower left is better"),
            ("patch", "Patches: lower left is better"),
        )
    ]


def build_cost_charts(results: Results) -> list[Chart]:
    """Build charts of the patch EER against communication rounds and against traffic."""
    histories = {
        name: method.progress for name, method in results.methods.items() if method.progress
    }
    if not histories:
        return []
    centralized = results.methods.get("centralized")
    reference_eers = [results.methods["federated"].patch.eer]
    reference_eers += [centralized.patch.eer] if centralized else []
    eers = [point.patch_eer for history in histories.values() for point in history] + reference_eers
    min_eer, max_eer = min(eers), min(max(eers), max(reference_eers) + MAX_EER_MARGIN)
    tick_step = next(step for step in (0.01, 0.02, 0.05, 0.1, 1) if max_eer - min_eer < 7 * step)
    tick_indices = range(int(min_eer / tick_step), int(max_eer / tick_step) + 2)
    y_ticks = [index * tick_step for index in tick_indices]
    y_axis = Axis("Patch EER, %", y_ticks, float, lambda rate: f"{100 * rate:.0f}")

    def build_chart(title: str, x_title: str, lines: dict[str, Points]) -> Chart:
        log_costs = [math.log10(cost) for points in lines.values() for cost, _ in points]
        exponents = range(math.floor(min(log_costs)), math.floor(max(log_costs)) + 2)
        x_ticks = [10.0**exponent for exponent in exponents]
        if centralized:
            lines["centralized"] = [(x, centralized.patch.eer) for x in (x_ticks[0], x_ticks[-1])]
        return Chart(title, Axis(x_title, x_ticks, math.log10, "{:g}".format), y_axis, lines)

    return [
        build_chart(
            "By rounds: lower left is better",
            "Communication rounds",
            {
                name: [(point.exchanges, point.patch_eer) for point in history]
                for name, history in histories.items()
            },
        ),
        build_chart(
            "By traffic: lower left is better",
            "Megabytes to and from one site",
            {
                name: [(point.bytes / 1e6, point.patch_eer) for point in history]
                for name, history in histories.items()
            },
        ),
    ]
