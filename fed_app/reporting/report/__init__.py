"""One self-contained HTML page for a run or a sweep, with each plot also saved as a PNG."""

from dataclasses import replace
from pathlib import Path

from fed_app.errors import FedwardError
from fed_app.reporting.events import check_tensorboard_installed, create_event_updater
from fed_app.reporting.report.page import Page, write_page
from fed_app.reporting.report.paper import list_exported_tables, write_paper_files
from fed_app.reporting.report.style import apply_style
from fed_app.storage.provenance import has_header
from fed_app.storage.run_directory import RESULTS_FILE, SCENARIO_FILE, RunDirectory
from fed_app.storage.sweep_results import RUNS_DIRECTORY


def write_report(path: Path, *, paper: bool = False, tensorboard: bool = False) -> Path:
    """Write `report.html` and `figures/` in a run or sweep directory; return the page path.

    `paper` adds vector figures and `tables/`, and is implied if they exist, so that they never
    show earlier results. `tensorboard` adds each run's events.
    """
    path = path.expanduser().resolve()
    if tensorboard:
        check_tensorboard_installed()
    with apply_style():
        page = _build_page(path)
        page = replace(page, sections=list(page.sections))
        page_path = write_page(path, page)
        if paper or list_exported_tables(path):
            write_paper_files(path, page.sections)
    if tensorboard:
        is_run = (path / SCENARIO_FILE).exists()
        for run_path in [path] if is_run else sorted((path / RUNS_DIRECTORY).glob("*/")):
            create_event_updater([RunDirectory(run_path)])()
    return page_path


def _build_page(path: Path) -> Page:
    # The imports are lazy, so that a run report does not import pandas.
    if (path / SCENARIO_FILE).exists():
        from fed_app.reporting.report.run_page import build_run_page

        run_directory = RunDirectory(path)
        run_directory.check_holds_run()
        return build_run_page(run_directory)
    if (path / RESULTS_FILE).exists() and has_header(path / RESULTS_FILE, "run,case,"):
        from fed_app.reporting.report.sweep_page import build_sweep_page

        return build_sweep_page(path)
    raise FedwardError(
        f"{path} is not a run or sweep directory: it has no {SCENARIO_FILE} and no "
        f"{RESULTS_FILE} written by a sweep."
    )
