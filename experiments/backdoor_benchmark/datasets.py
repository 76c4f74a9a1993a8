"""Writes the benchmark's datasets and its LeNet checkpoint to `DATA_DIRECTORY`."""

import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits, make_classification

from fed_app.datasets.loading import load_dataset

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "data"
FASHION_SUBSETS = {"two-class": (0, 8), "three-class": (2, 7, 9), "five-class": (1, 2, 5, 6, 8)}
ADULT_ROW_COUNTS = {"adult-train.csv": 6000, "adult-test.csv": 2000}
CIFAR_SIZES = {"train": 10_000, "test": 300}
# The class count and the column count of each synthetic table, which only tuning uses.
SYNTHETIC_SHAPES = ((2, 20), (2, 60), (3, 40), (4, 24), (5, 100), (8, 48))
COPIED_FILES = ("winequality-white.csv", "pneumoniamnist.npz")


def write_core_datasets(source_directory: Path) -> None:
    """Write the datasets of the core suite, from the public files under `source_directory`."""
    (DATA_DIRECTORY / "adult").mkdir(parents=True, exist_ok=True)
    for name, classes in FASHION_SUBSETS.items():
        _write_fashion_subset(name, classes)
    digits = load_digits()
    np.savez(DATA_DIRECTORY / "digits.npz", x=digits.data.astype("f") / 16, y=digits.target)
    for seed, (class_count, width) in enumerate(SYNTHETIC_SHAPES):
        rows, labels = make_classification(
            2500,
            width,
            n_informative=width // 3,
            n_classes=class_count,
            class_sep=2.0,
            random_state=seed,
        )
        rows = (rows - rows.min(axis=0)) / np.ptp(rows, axis=0)
        np.savez(DATA_DIRECTORY / f"synthetic-{seed}.npz", x=rows.astype("f"), y=labels)
    for name, row_count in ADULT_ROW_COUNTS.items():
        with find_file(source_directory, name).open() as file:
            (DATA_DIRECTORY / "adult" / name).write_text("".join(islice(file, row_count)))
    for name in COPIED_FILES:
        shutil.copyfile(find_file(source_directory, name), DATA_DIRECTORY / name)


def write_large_datasets(source_directory: Path) -> None:
    """Write the datasets of the large suite, and copy its checkpoint."""
    (DATA_DIRECTORY / "sst2").mkdir(parents=True, exist_ok=True)
    for name in "train.tsv", "test.tsv":
        shutil.copyfile(find_file(source_directory, name), DATA_DIRECTORY / "sst2" / name)
    name = "cifar10-resnet18.npz"
    shutil.copyfile(find_file(source_directory, name), DATA_DIRECTORY / name)
    subset = next(source_directory.rglob("cifar10-subset.npz"), None)
    dataset, arrays = load_dataset("npz", str(subset)) if subset else load_dataset("cifar10"), {}
    for split_name, split in ("train", dataset.train), ("test", dataset.test):
        arrays[f"x_{split_name}"] = split.inputs[: CIFAR_SIZES[split_name]]
        arrays[f"y_{split_name}"] = split.labels[: CIFAR_SIZES[split_name]]
    np.savez(DATA_DIRECTORY / "cifar10.npz", allow_pickle=False, **arrays)


def find_file(directory: Path, name: str) -> Path:
    """Return the file `name` in `directory` or below it."""
    if path := next(directory.rglob(name), None):
        return path
    raise SystemExit(f"{directory} lacks {name}. docs/benchmark.md lists the sources.")


def _write_fashion_subset(name: str, classes: Sequence[int]) -> None:
    dataset, arrays = load_dataset("fashion-mnist-sample"), {}
    for split_name, split in ("train", dataset.train), ("test", dataset.test):
        subset = split.take_samples(np.flatnonzero(np.isin(split.labels, classes)))
        arrays[f"x_{split_name}"] = subset.inputs
        arrays[f"y_{split_name}"] = np.searchsorted(classes, subset.labels)
    np.savez(DATA_DIRECTORY / f"{name}.npz", allow_pickle=False, **arrays)
