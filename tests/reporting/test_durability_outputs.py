"""Durability in the summary, the result table, the console and the reports."""

import json

import pytest
import tomli_w

from fed_app.api import load_run, load_sweep
from fed_app.reporting.report.run_page import build_run_page
from fed_app.reporting.report.sweep_page import build_sweep_page
from fed_app.reporting.summaries import describe_run, is_stalled
from fed_app.reporting.sweep_table import format_seed_means
from fed_app.simulation.sweep import Sweep
from fed_app.storage.run_directory import SUMMARY_FILE, RunDirectory


@pytest.fixture(scope="module")
def sweep(tiny_settings, run_in_process, tmp_path_factory):
    path = tmp_path_factory.mktemp("durability")
    grid = {"rounds": 4, "attack.stop": 2, "defense.name": ["fedavg", "oracle", "mst-ad"]}
    (path / "grid.toml").write_text(tomli_w.dumps(tiny_settings | grid))
    sweep = Sweep.from_file(path / "grid.toml", path / "out")
    for run_directory in sweep.run_directories.values():
        run_in_process(run_directory)
    sweep.complete_runs(None, lambda: None)
    return sweep


def test_results_match_round_and_client_tables(sweep):
    for row in load_sweep(sweep.out).to_dict("records"):
        run_directory = sweep.run_directories[row["run"]]
        run, summary = load_run(run_directory.path), run_directory.read_summary()
        honest = run.clients[run.clients["role"] == "honest"]
        expected = {
            "peak_asr": run.rounds["asr"].max(),
            "backdoor_lifespan_lower_bound": max([2, *run.rounds.query("asr >= 0.5")["round"]]) - 2,
            "honest_excluded": honest["excluded"].mean(),
            "max_client_false_positive_rate": honest.groupby("client")["excluded"].mean().max(),
        }
        for source in row, summary:
            assert {key: source[key] for key in expected} == pytest.approx(expected)
        assert run.rounds["attackers"].tolist() == [3, 3, 0, 0]
        assert run.rounds["honest"].tolist() == [5] * 4


def test_asr_chart_plots_each_defense_and_attack_stop(sweep):
    sections = {item.title: item for item in build_sweep_page(sweep.out).sections if item}
    *curves, stop_line = sections["Attack success by round"].figure.axes[0].lines
    assert [list(curve.get_ydata()) for curve in curves] == [
        [row["asr"] for row in run.read_rounds()] for run in sweep.run_directories.values()
    ]
    assert list(stop_line.get_xdata()) == [2, 2]
    assert {"peak ASR", "lifespan"} <= set(sections["Means over seeds"].columns)


def test_run_page_labels_former_attackers(sweep):
    *_, run_directory = sweep.run_directories.values()
    sections = {item.title: item for item in build_run_page(run_directory).sections if item}
    labels = [text.get_text() for text in sections["Verdicts"].figure.legends[0].get_texts()]
    assert any(label.startswith("former attacker") for label in labels)


@pytest.mark.parametrize(
    ("lifespan", "expected"), [(2, ": 2 rounds after"), (None, ": at least 2 rounds after")]
)
def test_run_outputs_distinguish_lower_bound(sweep, tmp_path, lifespan, expected):
    run_directory = RunDirectory(
        next(iter(sweep.run_directories.values())).path.copy(tmp_path / "a")
    )
    changes = {"backdoor_lifespan": lifespan, "backdoor_lifespan_lower_bound": 2}
    summary = run_directory.read_summary() | changes
    (run_directory.path / SUMMARY_FILE).write_text(json.dumps(summary))
    assert expected in " ".join(describe_run(run_directory))
    assert expected in build_run_page(run_directory).details


@pytest.mark.parametrize(
    ("lifespans", "expected"), [([1, 2, 3], "2.0 ± 1.0"), ([1, 2, float("nan")], "≥ 2.0")]
)
def test_seed_means_mark_lower_bound_if_any_backdoor_outlives_run(sweep, lifespans, expected):
    results = load_sweep(sweep.out).assign(
        seed=range(3), backdoor_lifespan=lifespans, backdoor_lifespan_lower_bound=[1, 2, 3]
    )
    means = format_seed_means(results.assign(**{"defense.name": "fedavg"}))
    assert means.rows[0][1 + means.metric_headings.index("lifespan")] == expected


def test_is_stalled_is_false_if_only_former_attackers_are_accepted():
    row = {"true_positives": 0, "attackers": 0, "false_positives": 2, "honest": 2}
    assert [is_stalled(row | {"train_loss": loss}) for loss in (0.5, None)] == [False, True]
