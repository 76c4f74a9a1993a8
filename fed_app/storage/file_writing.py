"""Writes files atomically, and formats CSV lines that a spreadsheet reads as text."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# Matches the apostrophe with which `format_csv_line` escapes a formula.
FORMULA_ESCAPE = re.compile(r"^'(?='*[-=+@\t\r])")


@contextmanager
def write_atomically(path: Path, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Write a file so that a crash or a full disk leaves its previous contents intact.

    If `private` is true, the file is created with mode 0600.
    """
    partial = path.with_name(f"{path.name}.partial")
    mode = 0o600 if private else 0o666
    # A stale temporary file could have broader permissions, or be open in another process.
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def format_csv_line(cells: Iterable[Any]) -> bytes:
    """Encode `cells` as one CSV row, with line breaks quoted and formulas escaped."""
    line = io.StringIO()
    # `csv.writer` quotes a carriage return only if `lineterminator` contains one.
    csv.writer(line, lineterminator="\r\n").writerow(map(_escape_formula, cells))
    return line.getvalue().removesuffix("\r\n").encode(errors="replace") + b"\n"


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and FORMULA_ESCAPE.match(f"'{value}")
    return f"'{value}" if is_formula else value
