"""A sweep directory: one run directory per cell under `runs`, and a combined `results.csv`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fed_app.config.settings import DEFAULTS, to_settings
from fed_app.errors import FedwardError
from fed_app.simulation.component_checks import check_components
from fed_app.simulation.grid import Cell, prefix_errors, read_grid
from fed_app.simulation.launcher import launch_runs
from fed_app.storage.data_record import verify_data
from fed_app.storage.file_writing import format_csv_line, write_atomically
from fed_app.storage.import_guard import (
    allow_component_imports,
    check_import_locations,
    format_settings,
    get_code_settings,
    isolate_imports,
)
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import LOG_FILE, RESULTS_FILE, RunDirectory
from fed_app.storage.sweep_results import (
    RESULT_METRICS,
    RUNS_DIRECTORY,
    SWEEP_FILE,
    is_sweep_directory,
    read_result_row,
)

FIXED_SETTING_COLUMNS = ("seed", "attack.share", "defense.name")


def _check_import_paths(cells: Sequence[Cell], file: Path, out: Path) -> None:
    """Raise if `file` is a sweep's copy with code settings, or `out` has an imported module."""
    if file.name == SWEEP_FILE and is_sweep_directory(file.parent.resolve()):
        for cell in cells:
            if code_settings := get_code_settings(cell.scenario):
                raise FedwardError(
                    f"{file} is in a sweep directory and has {format_settings(code_settings)}, "
                    "which would be imported and called, read or downloaded. If you trust it, "
                    "pass a sweep file from elsewhere."
                )
    for key, name in sorted(
        {item for cell in cells for item in cell.scenario.import_paths.items()}
    ):
        check_import_locations({key: name}, out)


def _claim_runs(cells: Sequence[Cell], file_contents: bytes, out: Path) -> dict[str, RunDirectory]:
    """Create or reopen the sweep directory `out`, and return its run directories by name."""
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) and not is_sweep_directory(out):
        raise FedwardError(f"{out} is neither empty nor a sweep directory. Choose another.")
    runs_path = out / RUNS_DIRECTORY
    runs_path.mkdir(exist_ok=True)
    with lock_directory(out):
        verify_data((RunDirectory(runs_path / cell.name), cell.scenario.data) for cell in cells)
        with write_atomically(out / SWEEP_FILE) as copy:
            copy.write(file_contents)
        return {
            cell.name: RunDirectory.claim_for_scenario(
                cell.scenario, runs_path / cell.name, resume=True
            )
            for cell in cells
        }


@dataclass(frozen=True)
class Sweep:
    """A validated grid, with a run directory for each of its cells."""

    out: Path
    cells: Sequence[Cell]
    run_directories: dict[str, RunDirectory]

    @classmethod
    def from_file(cls, file: Path, out: Path) -> Sweep:
        """Validate every cell of `file` before creating or changing anything in `out`."""
        cells, file_contents = read_grid(file), file.read_bytes()
        out = out.expanduser().resolve()
        _check_import_paths(cells, file, out)
        has_import_paths = any(cell.scenario.import_paths for cell in cells)
        with allow_component_imports(out, has_import_paths=has_import_paths):
            for cell in cells:
                with prefix_errors(file, cell.case):
                    check_components(cell.scenario)
            return cls(out, cells, _claim_runs(cells, file_contents, out))

    def complete_runs(self, workers: int | None, on_poll: Callable[[], None]) -> None:
        """Execute the unfinished runs, and write `results.csv` even after an exception."""
        with lock_directory(self.out), isolate_imports(self.out):
            # Write `results.csv` before the runs too, so that an incomplete sweep can be reported.
            self._write_results()
            try:
                launch_runs(
                    list(self.run_directories.values()),
                    self.out / LOG_FILE,
                    workers=workers,
                    on_poll=on_poll,
                )
            finally:
                self._write_results()

    def _write_results(self) -> None:
        settings = [to_settings(cell.scenario) for cell in self.cells]
        varied = [
            key
            for key in DEFAULTS
            if key in FIXED_SETTING_COLUMNS or len({values[key] for values in settings}) > 1
        ]
        with write_atomically(self.out / RESULTS_FILE) as file:
            file.write(
                format_csv_line(["run", "case", *varied, "status", *RESULT_METRICS, "error"])
            )
            for cell, values in zip(self.cells, settings, strict=True):
                outcome = read_result_row(self.run_directories[cell.name]).values()
                file.write(
                    format_csv_line([cell.name, cell.case, *map(values.get, varied), *outcome])
                )
