import pytest
import tomli_w

from fed_app.api import load_sweep
from fed_app.reporting.report import write_report
from fed_app.reporting.report.sweep_page import build_sweep_page
from fed_app.simulation.sweep import Sweep


@pytest.fixture
def section_builder(tiny_settings, run_in_process, tmp_path):
    """A function that runs all but `skip_count` runs of `grid` and returns sections by title."""

    def build_sections(grid, skip_count=0):
        (tmp_path / "grid.toml").write_text(tomli_w.dumps(tiny_settings | {"rounds": 2} | grid))
        sweep = Sweep.from_file(tmp_path / "grid.toml", tmp_path / "out")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "fed_app.simulation.sweep.launch_runs",
                lambda run_directories, *_, **__: [
                    run_in_process(run)
                    for run in run_directories[: len(run_directories) - skip_count]
                ],
            )
            sweep.complete_runs(None, lambda: None)
        return {
            section.title: section for section in filter(None, build_sweep_page(sweep.out).sections)
        }

    return build_sections


def test_sweep_page_has_detection_table_and_charts_for_backdoor_grid(section_builder, tmp_path):
    grid = {"seed": [1, 2], "attack.share": [0.25, 0.5], "defense.name": ["fedavg", "oracle"]}
    sections = section_builder(grid)
    assert list(sections) == [
        "Defenses against attacks",
        "Attack success and detection",
        "Means over seeds",
        "Attack success by round",
        "Training loss by round",
        "Confusion matrices",
        "Against the share of attackers",
    ]
    asr = load_sweep(tmp_path / "out").groupby(["attack.share", "defense.name"])["asr"]
    table = sections["Attack success and detection"]
    assert table.columns == ["Attack", "ASR", "ASR", "ED", "FP"]
    expected_cells = [
        f"{100 * m:.1f} ± {100 * s:.1f}" for m, s in zip(asr.mean(), asr.std(), strict=True)
    ]
    assert table.rows == [
        ["25% attackers", *expected_cells[:2], "1", "0"],
        ["50% attackers", *expected_cells[2:], "1", "0"],
    ]
    heat_map = sections["Defenses against attacks"].figure.axes[0].images[0].get_array()
    assert heat_map.ravel().tolist() == pytest.approx(asr.mean().tolist())


def test_sweep_page_plots_accuracy_against_adversarial_rate(section_builder, tmp_path):
    grid = {"attack.share": 0, "adversarial.rate": [0, 0.5, 1], "adversarial.test-every": 1}
    sections = section_builder(grid | {"adversarial.steps": 1, "defense.name": "fedavg"})
    assert "Natural and robust accuracy by round" in sections
    assert not {"Attack success and detection", "Attack success by round"} & sections.keys()
    results = load_sweep(tmp_path / "out")
    panels = sections["The trade-off against AR"].figure.axes
    for axes, key in zip(panels, ["accuracy", "robust_accuracy"], strict=True):
        assert axes.lines[0].get_xydata().tolist() == [
            [rate, value] for rate, value in zip([0, 0.5, 1], results[key], strict=True)
        ]


def test_sweep_page_titles_rows_by_case_and_marks_unfinished_runs(section_builder):
    cases = [{"name": "plain"}, {"name": "loud", "attack.scale": 5, "attack.trigger": "moving"}]
    sections = section_builder(
        {"seed": [1, 2], "defense.name": "fedavg", "case": cases}, skip_count=1
    )
    plain, loud = sections["Attack success and detection"].rows
    assert (plain[0], loud[0]) == ("plain", "loud")
    assert loud[1].endswith("(1/2)")
    assert [row[1:4] for row in sections["Unfinished runs"].rows] == [
        ("loud, fedavg", 2, "waiting")
    ]


def test_sweep_page_separates_defense_option_values(section_builder):
    sections = section_builder({"defense.name": "trimmed-mean", "defense.beta": [0.1, 0.3]})
    names = [name for name, _ in sections["Attack success and detection"].groups[1:]]
    assert names == ["trimmed-mean, beta 0.1", "trimmed-mean, beta 0.3"]


def test_write_report_accepts_sweep_without_finished_runs(section_builder, tmp_path):
    section_builder({"seed": [1, 2]}, skip_count=2)
    assert "Runs: 2 waiting." in write_report(tmp_path / "out").read_text(encoding="utf-8")
