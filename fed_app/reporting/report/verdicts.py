"""Plots the defense's verdict and the true role of each client in each round."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from fed_app.reporting.report.page import Chart
from fed_app.reporting.report.style import (
    BLACK,
    BLUE,
    FIGURE_WIDTH,
    GRAY,
    GREEN,
    ORANGE,
    PINK,
    VERMILION,
    create_figure,
    create_round_locator,
    select_ticks,
)
from fed_app.storage.decision_log import get_decision

Row = Mapping[str, str]

ROLES = {
    "attacker": "attacker",
    "former-attacker": "former attacker",
    "attacked": "honest under attack",
    "honest": "honest",
    "": "",
}
DECISIONS = {"kept": "kept", "excluded": "excluded", "would exclude": "kept only by monitor mode"}
# A color for each of `DECISIONS`, by role. In a deployment the role is the empty string.
ROLE_COLORS = {
    "attacker": (VERMILION, BLUE, "#F0E442"),
    "former-attacker": (ORANGE, GREEN, "#9AD8C4"),
    "attacked": ("#A9DBF5", PINK, "#7B4FA0"),
    "honest": ("#DDDDDD", BLACK, GRAY),
    "": ("#DDDDDD", BLUE, "#F0E442"),
}
ABSENT = ("did not participate", "#FFFFFF")
NO_REPLY_ENTRY = ("sent no reply", GRAY)
MAX_ROTATED_LABEL_COUNT = 60
MAX_SIZE_WITH_GRID_LINES = 100


def get_client_sort_key(row: Row) -> tuple[int, int, str]:
    """Return a key that sorts by role, then by client ID in numeric order."""
    return list(ROLES).index(row["role"]), len(row["client"]), row["client"]


def _get_legend_entry(row: Row) -> tuple[str, str]:
    if (decision := get_decision(row)) == "absent":
        return NO_REPLY_ENTRY
    labels = filter(None, [ROLES[row["role"]], DECISIONS[decision]])
    return ", ".join(labels), ROLE_COLORS[row["role"]][list(DECISIONS).index(decision)]


def build_verdicts_chart(rows: Sequence[Row]) -> Chart | None:
    """Plot the `rows` of `clients.csv` as a grid: one column per client, one row per round."""
    if not rows:
        return None
    latest_rows = sorted({row["client"]: row for row in rows}.values(), key=get_client_sort_key)
    columns = {row["client"]: column for column, row in enumerate(latest_rows)}
    rounds = int(rows[-1]["round"])
    legend_entries = {ABSENT: 0}
    cells = np.zeros((rounds, len(columns)), np.uint8)
    for row in rows:
        entry = legend_entries.setdefault(_get_legend_entry(row), len(legend_entries))
        cells[int(row["round"]) - 1, columns[row["client"]]] = entry

    figure = create_figure(min(1.8 + 0.16 * rounds, 6))
    # Raise the DPI, up to 400, so that each client column is at least one pixel wide.
    figure.set_dpi(np.clip(1.2 * len(columns) / FIGURE_WIDTH, figure.dpi, 400))
    axes = figure.subplots()
    palette = ListedColormap([color for _, color in legend_entries])
    extent = (-0.5, len(columns) - 0.5, rounds + 0.5, 0.5)
    axes.imshow(
        cells, palette, vmin=-0.5, vmax=len(legend_entries) - 0.5, aspect="auto", extent=extent
    )
    if max(cells.shape) <= MAX_SIZE_WITH_GRID_LINES:
        axes.vlines(np.arange(1, len(columns)) - 0.5, 0.5, rounds + 0.5, "white", linewidth=0.8)
        axes.hlines(np.arange(1, rounds) + 0.5, *extent[:2], "white", linewidth=0.8)
    has_roles = bool(latest_rows[0]["role"])
    axes.set(xlabel="Client, grouped by role" if has_roles else "Client", ylabel="Round")
    label_length = max(map(len, columns))
    if label_length > 4:  # Names or node ids, of which none can be inferred from its neighbors.
        figure.set_figheight(figure.get_figheight() + 1)
        axes.set_xticks(*select_ticks(list(columns), MAX_ROTATED_LABEL_COUNT, 20), rotation=90)
    else:
        axes.set_xticks(*select_ticks(list(columns), 100 // (label_length + 2)))
    axes.yaxis.set_major_locator(create_round_locator())
    used_entries = sorted(
        entry for entry, index in legend_entries.items() if (cells == index).any()
    )
    handles = [
        Patch(facecolor=color, edgecolor="#999999", label=name) for name, color in used_entries
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=4)
    caption = (
        "A kept attacker is a false negative; an excluded honest client is a false positive."
        if has_roles
        else "Client roles are unknown in a deployment, so only the verdicts are shown."
    )
    return Chart("verdicts", "Verdicts", caption, figure)
