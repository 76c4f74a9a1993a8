"""Migrates files of an earlier format version when a run is resumed."""

from collections.abc import Sequence
from pathlib import Path

from fed_app.errors import FedwardError
from fed_app.storage.file_writing import format_csv_line, write_atomically


def add_missing_columns(path: Path, columns: Sequence[str]) -> None:
    """Pad the numeric table at `path` with empty cells if its header is a prefix of `columns`."""
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.readline().decode(errors="replace").rstrip().split(",")
        if header == list(columns):
            return
        rows = file.read().splitlines()
    if header != list(columns[: len(header)]):
        raise FedwardError(f"Cannot append to {path}: its header is not {','.join(columns)}.")
    padding = b"," * (len(columns) - len(header))
    with write_atomically(path) as file:
        file.write(format_csv_line(columns))
        file.writelines(row + padding + b"\n" for row in rows)
