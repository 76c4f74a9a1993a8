import re

import pytest

from fed_app.config.settings import to_scenario
from fed_app.reporting.report import write_report
from fed_app.reporting.report.run_page import _build_reasons_table, build_run_page
from fed_app.storage.run_directory import ERROR_FILE, SUMMARY_FILE, RunDirectory


@pytest.fixture(scope="module")
def run_directory(tiny_settings, run_in_process, tmp_path_factory):
    scenario = to_scenario(tiny_settings | {"defense.name": "mst-ad", "adversarial.rate": 0.25})
    run_directory = RunDirectory.claim_for_scenario(
        scenario, tmp_path_factory.mktemp("run") / "<script>"
    )
    run_in_process(run_directory)
    return run_directory


@pytest.fixture(scope="module")
def report_html(run_directory):
    return write_report(run_directory.path).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def figures_by_name(run_directory):
    return {
        section.name: section.figure
        for section in build_run_page(run_directory).sections
        if hasattr(section, "figure")
    }


def test_write_report_embeds_and_saves_every_chart(run_directory, report_html):
    files = {file.stem for file in (run_directory.path / "figures").glob("*.png")}
    assert files == {"rounds", "verdicts", "correlation", "confusion", "samples"}
    assert re.findall(r'(?:src|href)="(.{10})', report_html) == ["data:image"] * 5


def test_write_report_includes_last_round_metrics(run_directory, report_html):
    summary = run_directory.read_summary()
    assert f"mst-ad excluded {summary['true_positives']} of 3 attackers" in report_html
    assert f"attack success {summary['asr']:.1%}" in report_html


def test_write_report_escapes_run_and_class_names(report_html):
    assert "<script" not in report_html
    assert "Fedward run: &lt;script&gt;" in report_html
    assert "0: &lt;script&gt;alert(1)&lt;/script&gt;, 1: =1+1" in report_html


def test_samples_caption_wraps_target_modulo_class_count(run_directory, report_html):
    assert run_directory.scenario.attack.target == 8
    assert r"triggered samples are classified as $\frac{$" in report_html


def test_curves_chart_plots_natural_and_robust_accuracy(run_directory, figures_by_name):
    plotted = [list(line.get_ydata()) for line in figures_by_name["rounds"].axes[0].lines]
    rounds = run_directory.read_rounds()
    assert plotted == [[row[key] for row in rounds] for key in ("accuracy", "robust_accuracy")]


def test_verdicts_chart_has_distinct_color_per_role_and_verdict(run_directory, figures_by_name):
    cells = figures_by_name["verdicts"].axes[0].images[0].get_array()
    columns = [label.get_text() for label in figures_by_name["verdicts"].axes[0].get_xticklabels()]
    entries = {
        (row["role"], row["excluded"], cells[int(row["round"]) - 1, columns.index(row["client"])])
        for row in run_directory.read_clients(3)
    }
    assert (
        len(entries)
        == len({entry[:2] for entry in entries})
        == len({entry[2] for entry in entries})
    )


def test_write_report_shows_error_and_completed_rounds_of_failed_run(
    tiny_settings, run_in_process, tmp_path
):
    run_directory = RunDirectory.claim_for_scenario(to_scenario(tiny_settings), tmp_path)
    run_in_process(run_directory)
    (tmp_path / SUMMARY_FILE).unlink()
    (tmp_path / ERROR_FILE).write_text("<b>broken</b>")
    report_html = write_report(tmp_path).read_text(encoding="utf-8")
    assert "This run failed: &lt;b&gt;broken" in report_html
    assert "By round" in report_html


def test_reasons_table_groups_clients_that_differ_only_in_score():
    clients = [
        {
            "client": str(client),
            "excluded": "True",
            "reason": f"trigger_detected (target_class={target}, score={score}, threshold=0.50)",
        }
        for client, (target, score) in enumerate([(8, 3.1), (2, 0.7), (8, 12.5)])
    ]
    assert _build_reasons_table(clients, {}).rows == [
        ("Excluded", "trigger_detected (target_class=2, threshold=0.50)", "1"),
        ("Excluded", "trigger_detected (target_class=8, threshold=0.50)", "0, 2"),
    ]
