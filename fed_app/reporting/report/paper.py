"""Exports a report for a paper: figures as PDF and SVG, and tables as LaTeX and Markdown."""

from collections.abc import Iterable
from pathlib import Path

from fed_app.reporting.report.page import Chart, Table
from fed_app.reporting.report.table_formats import (
    LATEX_HEADER,
    format_latex_table,
    format_markdown_table,
)
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.provenance import has_header
from fed_app.storage.run_directory import FIGURES_DIRECTORY

TABLES_DIRECTORY = "tables"
# The resolution of the raster parts of a vector figure, such as heat maps.
MIN_RASTER_DPI = 300
# Metadata by figure format. Without a date, the same results give the same bytes.
VECTOR_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def list_exported_tables(output_directory: Path) -> list[Path]:
    """Return the LaTeX files that `write_paper_files` has written to `output_directory`."""
    paths = (output_directory / TABLES_DIRECTORY).glob("*.tex")
    return [path for path in paths if path.stat().st_size and has_header(path, LATEX_HEADER)]


def write_paper_files(output_directory: Path, sections: Iterable[Chart | Table | None]) -> None:
    """Export `sections`, and delete exported tables that are no longer among them."""
    obsolete_paths = set(list_exported_tables(output_directory))
    for section in sections:
        if isinstance(section, Chart):
            _write_figure(output_directory / FIGURES_DIRECTORY, section)
        elif section:
            obsolete_paths.discard(_write_table(output_directory / TABLES_DIRECTORY, section))
    for path in obsolete_paths:
        path.with_suffix(".md").unlink(missing_ok=True)
        path.unlink()


def _write_figure(output_directory: Path, chart: Chart) -> None:
    dpi = max(chart.figure.dpi, MIN_RASTER_DPI)
    for suffix, metadata in VECTOR_METADATA.items():
        path = output_directory / f"{chart.name}.{suffix}"
        with write_atomically(path, private=chart.private) as file:
            chart.figure.savefig(file, format=suffix, dpi=dpi, metadata=metadata)


def _write_table(output_directory: Path, table: Table) -> Path:
    """Write `table` in both formats, and return the path of the LaTeX file."""
    output_directory.mkdir(exist_ok=True)
    path = output_directory / table.title.lower().replace(" ", "-")
    for suffix, format_table in {".md": format_markdown_table, ".tex": format_latex_table}.items():
        with write_atomically(path.with_suffix(suffix), private=table.private) as file:
            file.write(format_table(table).encode(errors="replace"))
    return path.with_suffix(".tex")
