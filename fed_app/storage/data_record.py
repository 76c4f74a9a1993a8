"""A run's `dataset.json`: the fingerprint of its data, and the columns that the reader selected."""

import json
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError

from fed_app.config.groups.data import Data
from fed_app.errors import FedwardError
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.run_directory import CHECKPOINT_FILE, DATASET_FILE, RunDirectory

if TYPE_CHECKING:
    from fed_app.datasets.dataset import Dataset


class DataRecord(BaseModel, frozen=True):
    """`fingerprint` is empty for a server without data, and the columns are empty for images."""

    fingerprint: str = ""
    deployed: bool = False
    label_column: str = ""
    feature_columns: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    imputed_values: dict[str, float] = {}

    @classmethod
    def from_dataset(cls, dataset: Dataset, *, deployed: bool) -> DataRecord:
        return cls(
            fingerprint=compute_fingerprint(dataset),
            deployed=deployed,
            label_column=dataset.label_column,
            feature_columns=dataset.feature_columns,
            ignored_columns=dataset.ignored_columns,
            feature_names=dataset.feature_names,
            imputed_values=dict(dataset.imputed_values),
        )


def compute_fingerprint(dataset: Dataset) -> str:
    """SHA-256 of the classes and the loaded samples, so paths and timestamps do not affect it."""
    digest = sha256(json.dumps(dataset.classes).encode())
    for split in dataset.train, dataset.test:
        for array in split.inputs, split.labels:
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.ravel().data)
    if dataset.sites is not None:
        digest.update(dataset.sites.data)
    return digest.hexdigest()


def read_data_record(run_directory: RunDirectory) -> DataRecord | None:
    """Return the stored record, or None for a format 1 run or before the run loads its data."""
    path = run_directory.path / DATASET_FILE
    if not path.exists():
        return None
    try:
        return DataRecord.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise FedwardError(f"Cannot read {path}: {error}") from error


def store_data_record(run_directory: RunDirectory, record: DataRecord) -> None:
    """Write `record`, or raise if the run has results with a different data fingerprint."""
    check_fingerprint(run_directory, record.fingerprint, run_directory.scenario.data)
    with write_atomically(run_directory.path / DATASET_FILE) as file:
        file.write(record.model_dump_json(indent=2).encode())


def check_fingerprint(run_directory: RunDirectory, fingerprint: str, data: Data) -> None:
    """Raise if the run has results and its stored fingerprint differs from `fingerprint`."""
    record = _read_committed_record(run_directory)
    if record and record.fingerprint != fingerprint:
        raise FedwardError(
            f"The data in {data.path or data.name} differs from the data of the run in "
            f"{run_directory.path}: its fingerprint is {fingerprint[:12]}, "
            f"not {record.fingerprint[:12]}. "
            "Restore the original data, or start again in a new output directory."
        )


def verify_data(runs: Iterable[tuple[RunDirectory, Data]]) -> None:
    """Check each run's fingerprint against its `Data` settings, loading each dataset once."""

    @cache
    def load_fingerprint(name: str, path: str, **options: object) -> str:
        from fed_app.datasets.loading import load_dataset

        return compute_fingerprint(load_dataset(name, path, **options))  # type: ignore[arg-type]

    for run_directory, data in runs:
        if record := _read_committed_record(run_directory):
            scenario = run_directory.scenario.model_copy(update={"data": data})
            options = scenario.get_reader_options(deployed=record.deployed)
            check_fingerprint(
                run_directory, load_fingerprint(data.name, data.path, **options), data
            )


def has_fingerprint(run_directory: RunDirectory) -> bool:
    """Return whether the run has both results and a stored data fingerprint."""
    return _read_committed_record(run_directory) is not None


def _read_committed_record(run_directory: RunDirectory) -> DataRecord | None:
    # Before the first checkpoint no result depends on the dataset, so the dataset may change.
    has_results = run_directory.finished or (run_directory.path / CHECKPOINT_FILE).exists()
    record = read_data_record(run_directory) if has_results else None
    return record if record and record.fingerprint else None
