"""Colors, Matplotlib settings and axis formatting shared by all plots."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fed_app.config.scenario import Scenario

# The Okabe-Ito palette, which is colorblind-safe.
BLUE, VERMILION, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, BLACK, GRAY = "#E69F00", "#56B4E9", "#000000", "#888888"
COLORS = (BLUE, VERMILION, GREEN, PINK, ORANGE, SKY, BLACK, GRAY)
MARKERS = "os^DvPX"
DASHES = ("-", "--", ":")
FIGURE_WIDTH = 11

LABELS = {
    "accuracy": "Accuracy",
    "robust_accuracy": "Robust accuracy (PGD-20)",
    "f1": "F1 score",
    "auc": "AUC",
    "rmse": "RMSE",
    "r2": "R²",
    "prediction_shift": "Prediction shift",
    "asr": "Attack success rate",
    "loss": "Test loss",
    "train_loss": "Training loss",
}
STYLE: Any = {
    "text.parse_math": False,  # Labels that contain `$` must not be parsed as mathtext.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # A fixed title position avoids measuring every tick label.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.dpi": 110,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Many publishers reject the default, Type 3 fonts.
    "svg.hashsalt": "fedward",  # Makes element ids reproducible.
    "image.interpolation": "nearest",
    "image.interpolation_stage": "data",
}


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply `STYLE` over Matplotlib's defaults, and restore the caller's rcParams on exit."""
    with mpl.rc_context(), warnings.catch_warnings():
        # Missing glyphs are harmless: the HTML page also lists each label as text.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        mpl.rcdefaults()
        mpl.rcParams.update(STYLE)
        yield


def create_figure(height: float, width: float = FIGURE_WIDTH) -> Figure:
    """Create a figure of `width` by `height` inches with constrained layout."""
    return Figure((width, height), layout="constrained")


def get_line_style(index: int, point_count: int) -> dict[str, Any]:
    """Return the style of line `index`. Markers vary with colors, for grayscale output."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": DASHES[index // len(COLORS) % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markersize": 4,
        "markevery": max(point_count // 15, 1),
    }


def create_round_locator() -> MaxNLocator:
    """Create a tick locator for evenly spaced integer round numbers."""
    return MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def label_axes(axes: Axes, x_label: str, y_label: str, *, is_rate: bool) -> None:
    """Set the axis labels and ticks. With `is_rate`, the y axis spans 0 to 100%."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(axis="y", color="#E6E6E6")
    if x_label == "Round":
        axes.xaxis.set_major_locator(create_round_locator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if is_rate:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5))


def mark_attack_stop(axes: Axes, scenario: Scenario) -> None:
    """Draw a vertical line at `attack.stop`, if the attack stops before the last round."""
    if 0 < scenario.attack.stop < scenario.rounds:
        axes.axvline(scenario.attack.stop, color=GRAY, linestyle="--", linewidth=1)


def truncate_label(name: str, max_length: int) -> str:
    """Collapse whitespace in `name` and elide its middle to fit `max_length` characters."""
    name = " ".join(name.split())
    return (
        name
        if len(name) <= max_length
        else f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    )


def select_ticks(
    names: Sequence[str], max_count: int, max_length: int = 12
) -> tuple[range, list[str]]:
    """Return at most `max_count` evenly spaced indices into `names`, and their labels."""
    positions = range(0, len(names), -(-len(names) // max_count))
    return positions, [truncate_label(names[position], max_length) for position in positions]
