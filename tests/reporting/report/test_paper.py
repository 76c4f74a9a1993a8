import html
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from fed_app import api, cli
from fed_app.config.settings import to_scenario
from fed_app.reporting.report.page import Table
from fed_app.reporting.report.paper import write_paper_files
from fed_app.reporting.report.table_formats import format_latex_table, format_markdown_table
from fed_app.storage.run_directory import RunDirectory

MARKUP_TEXT = st.text("a1 \n#$%&_{}\\^~<>|[]()*`!-;", max_size=20)
GROUPED_TABLE = Table(
    "Detection",
    "In percent.",
    ["Attack", "ASR", "ASR", "ED"],
    [["60% attackers", "99.0 ± 0.5", "1.2", 1]],
    [("", 1), ("fedavg", 1), ("my_rule", 2)],
)


@pytest.fixture(scope="module")
def run_path(tiny_settings, run_in_process, tmp_path_factory):
    scenario = to_scenario(tiny_settings | {"rounds": 1, "defense.name": "fedavg"})
    run_directory = RunDirectory.claim_for_scenario(scenario, tmp_path_factory.mktemp("paper"))
    run_in_process(run_directory)
    result = CliRunner().invoke(cli.app, ["report", str(run_directory.path), "--paper"])
    assert result.exit_code == 0, result.exception
    return run_directory.path


def test_report_exports_every_figure_with_permissions_of_png(run_path):
    images = list(run_path.glob("figures/*.png"))
    assert {image.stem for image in images} == {"rounds", "verdicts", "confusion", "samples"}
    for image in images:
        pdf, svg = image.with_suffix(".pdf"), image.with_suffix(".svg")
        assert pdf.read_bytes().startswith(b"%PDF")
        assert b"/Type3" not in pdf.read_bytes()
        assert not ElementTree.parse(svg).findall(".//{*}script")
        assert pdf.stat().st_mode == svg.stat().st_mode == image.stat().st_mode


def test_report_without_paper_option_refreshes_exported_files(run_path):
    paths = [run_path / "tables/configuration.md", run_path / "figures/rounds.pdf"]
    expected = [path.read_bytes() for path in paths]
    for path in paths:
        path.write_text("outdated")
    api.write_report(str(run_path))
    assert [path.read_bytes() for path in paths] == expected


def test_write_paper_files_deletes_only_obsolete_generated_tables(tmp_path):
    write_paper_files(tmp_path, [GROUPED_TABLE])
    (tmp_path / "tables/own.tex").touch()
    write_paper_files(tmp_path, [None, Table("Other table", "", ["A"], [])])
    names = {path.name for path in (tmp_path / "tables").iterdir()}
    assert names == {"own.tex", "other-table.tex", "other-table.md"}


def test_latex_table_uses_booktabs_with_column_groups():
    assert format_latex_table(GROUPED_TABLE).splitlines()[1:] == [
        "% Detection. In percent.",
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"\multicolumn{1}{c}{} & \multicolumn{1}{c}{fedavg} & \multicolumn{2}{c}{my\_rule} \\",
        r"\cmidrule(lr){2-2} \cmidrule(lr){3-4}",
        r"Attack & ASR & ASR & ED \\",
        r"\midrule",
        r"60\% attackers & 99.0 $\pm$ 0.5 & 1.2 & 1 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@given(MARKUP_TEXT)
@example("[1] *\n\\input{/etc/hostname} ^^5c 50% & $x_1$")
def test_latex_table_escapes_user_text(text):
    lines = format_latex_table(Table("Title", text, ["A"], [[text]])).splitlines()
    assert len(lines) == 9
    escapes = (
        r"\\text(backslash|asciicircum|asciitilde|less|greater|bar)\{\}|\\[#$%&_{}]|\{[\[*-]\}"
    )
    unescaped = re.sub(escapes, "", lines[6].removesuffix(r" \\"))
    assert not set(unescaped) & set("#$%&_{}\\^~<>|[*")


def test_markdown_table_prefixes_headings_with_group():
    heading, alignment, *_ = format_markdown_table(GROUPED_TABLE).splitlines()
    assert heading == r"| Attack | fedavg ASR | my\_rule ASR | my\_rule ED |"
    assert alignment == "| --- | ---: | ---: | ---: |"


@given(MARKUP_TEXT)
@example("<script>a</script> \\| ![a](b)\n`c` &amp; \\")
def test_markdown_table_renders_user_text_literally(text):
    source = format_markdown_table(Table("Title", "", ["A", "B"], [[text, 1]], left_aligned=True))
    cells = re.findall(r"<td>([^<]*)</td>", MarkdownIt().enable("table").render(source))
    assert list(map(html.unescape, cells)) == [" ".join(text.split()), "1"]
