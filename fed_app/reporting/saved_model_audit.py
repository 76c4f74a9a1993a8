"""Audits and repairs a finished run's saved model on the server's samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fed_app.config.settings import Settings
from fed_app.datasets.dataset import Split
from fed_app.errors import FedwardError
from fed_app.probing import torch_probe
from fed_app.reporting.saved_model import SavedModel, open_saved_model, read_scenario
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.locking import lock_directory
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies.audit import AuditError, AuditResult, audit_model, repair_backdoors
from fed_app.strategies.audit.config import CONFIG
from fed_app.strategies.probe import Probe
from fed_app.strategies.probe_samples import TaskName

REPAIRED_MODEL_FILE = "model-repaired.pt"
# The share of the samples that a repair does not train on, to measure its cost.
HELD_OUT_SHARE = 1 / 3
MAX_SAMPLE_COUNT = 10_000


@dataclass(frozen=True)
class Repair:
    """A repaired model's file, its audit, and the metrics on `held_out_count` samples."""

    path: Path
    audit: AuditResult
    metrics_before: dict[str, float]
    metrics_after: dict[str, float]
    held_out_count: int


class RunAudit:
    """Holds a run's model and its clean `samples`, in random order.

    They are a simulation's test split, or all of a deployed server's data.
    """

    def __init__(self, path: Path, saved: SavedModel, task_name: TaskName, seed: int) -> None:
        self.path, self.saved = path, saved
        self._task_name, self._seed = task_name, seed
        train, samples = saved.dataset.train, saved.dataset.test
        if saved.is_deployed:
            pairs = (train.inputs, samples.inputs), (train.labels, samples.labels)
            samples = Split(*map(np.concatenate, pairs))
        if len(samples) < CONFIG.min_sample_count:
            source = "the server's data" if saved.is_deployed else "the test split"
            raise AuditError(
                f"{source} has {len(samples)} samples, and the audit needs "
                f"{CONFIG.min_sample_count}"
            )
        order = np.random.default_rng(seed).permutation(len(samples))
        self.samples = samples.take_samples(order[:MAX_SAMPLE_COUNT])
        self._arrays = saved.task.get_arrays(saved.model)
        self._probe = self._build_probe(self.samples)

    def audit_model(self) -> AuditResult:
        """Test the saved model."""
        return audit_model(self._probe, self._arrays, seed=self._seed)

    def repair_model(self, audit: AuditResult) -> Repair:
        """Remove the backdoors of `audit`, and write the result beside the saved model."""
        task, model = self.saved.task, deepcopy(self.saved.model)
        held_out_count = round(HELD_OUT_SHARE * len(self.samples))
        training = self.samples.take_samples(slice(held_out_count, None))
        if len(training) < CONFIG.min_sample_count:
            raise AuditError(
                f"the repair needs {CONFIG.min_sample_count} samples beside the {held_out_count} "
                f"that measure its cost, and has {len(training)}"
            )
        arrays = repair_backdoors(self._build_probe(training), self._arrays, audit, seed=self._seed)
        task.set_arrays(model, arrays)
        held_out = task.to_tensors(self.samples.take_samples(slice(held_out_count)))
        before, after = (
            task.evaluate_model(tested, *held_out).metrics for tested in (self.saved.model, model)
        )
        new_audit = audit_model(self._probe, arrays, seed=self._seed)
        path = self.path / REPAIRED_MODEL_FILE
        with lock_directory(self.path), write_atomically(path) as file:
            torch.save(model.state_dict(), file)
        return Repair(path, new_audit, before, after, held_out_count)

    def _build_probe(self, samples: Split) -> Probe:
        model, task = self.saved.model, self.saved.task
        inputs, labels = task.to_tensors(samples)
        names = task.get_array_names(model)
        return torch_probe(model, inputs, labels, array_names=names, task=self._task_name)


@contextmanager
def open_run_audit(
    path: Path, confirmed: Settings | None = None, seed: int = 0
) -> Iterator[RunAudit]:
    """Load the run in `path`, with the `confirmed` settings of `open_saved_model`."""
    run_directory = RunDirectory(path.expanduser().resolve())
    scenario = read_scenario(run_directory)
    try:
        if scenario.data.name == "text":
            raise AuditError("the audit follows input gradients, and token ids have none")
        with open_saved_model(run_directory, scenario, confirmed) as saved:
            yield RunAudit(run_directory.path, saved, scenario.task, seed)
    except AuditError as error:
        raise FedwardError(f"Cannot audit or repair {run_directory.path}: {error}.") from error
