"""Loads a finished run's saved model, and evaluates it on clean and adversarial examples."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from fed_app.config.groups.fields import find_closest_match
from fed_app.config.scenario import Scenario
from fed_app.config.settings import Settings, resolve_data_path, to_scenario, to_settings
from fed_app.datasets.dataset import Dataset
from fed_app.datasets.loading import load_dataset
from fed_app.errors import FedwardError
from fed_app.evaluation.robustness import TEST_ATTACKS, compute_robust_accuracy
from fed_app.models.scenario_model import build_scenario_model
from fed_app.reporting.metrics import format_metric
from fed_app.reporting.operator_summary import describe_resume
from fed_app.reporting.summaries import METRIC_NAMES
from fed_app.storage.data_record import check_fingerprint, compute_fingerprint
from fed_app.storage.import_guard import (
    allow_component_imports,
    check_code_confirmed,
    check_import_locations,
    format_assignment,
    get_code_settings,
)
from fed_app.storage.run_directory import MODEL_FILE, SCENARIO_FILE, RunDirectory
from fed_app.tasks.building import build_task
from fed_app.tasks.task import Task
from fed_app.training.adversarial_examples import draw_samples

# Evaluation imports only the dataset reader and the model factory.
IMPORTED_GROUPS = ("data.", "model.")


@dataclass(frozen=True)
class SavedModel:
    """A run's model and data. In a deployment, that is the server's data."""

    model: nn.Module
    task: Task
    dataset: Dataset
    is_deployed: bool


def read_scenario(run_directory: RunDirectory) -> Scenario:
    """Return the run's scenario, with an absolute `data.path`."""
    return to_scenario(resolve_data_path(to_settings(run_directory.scenario), Path.cwd()))


@contextmanager
def open_saved_model(
    run_directory: RunDirectory, scenario: Scenario, confirmed: Settings | None
) -> Iterator[SavedModel]:
    """Load the run's model. Its custom modules can be imported within the context.

    `confirmed` must match the run's custom `data.name` and `model.name`, and their options.
    """
    if not run_directory.finished:
        raise FedwardError(
            f"{run_directory.path} holds no finished run, so it has no final {MODEL_FILE}. "
            "`fedward rollback --total-rounds` makes a copy that finishes earlier.\n"
            f"{describe_resume(run_directory)}{run_directory.describe_cancellation()}"
        )
    code_settings = _select_imported_settings(get_code_settings(scenario))
    import_paths = _select_imported_settings(scenario.import_paths)
    check_code_confirmed(
        code_settings, confirmed or {}, run_directory.path / SCENARIO_FILE, _format_confirmation
    )
    check_import_locations(import_paths, run_directory.path)
    with allow_component_imports(run_directory.path, has_import_paths=bool(import_paths)):
        summary = run_directory.read_summary()
        is_deployed = summary.get("deployed", False)
        dataset = _load_dataset(scenario, deployed=is_deployed)
        check_fingerprint(run_directory, compute_fingerprint(dataset), scenario.data)
        task = build_task(scenario, dataset.classes)
        model = _load_model(run_directory.path / MODEL_FILE, scenario, dataset, task)
        if "frozen_digest" in summary:
            task.check_frozen_digest(model, summary["frozen_digest"])
        yield SavedModel(model, task, dataset, is_deployed)


def evaluate_saved_model(
    path: Path, attack: str, eps: float | None, samples: int, confirmed: Settings | None = None
) -> str:
    """Return the metrics and robust accuracy of a run's model on `samples` test samples, as text.

    `confirmed` is that of `open_saved_model`.
    """
    if attack not in TEST_ATTACKS:
        raise FedwardError(
            f"Unknown attack {attack!r}. "
            f"Did you mean {find_closest_match(attack, TEST_ATTACKS)!r}? "
            f"Choose from {', '.join(TEST_ATTACKS)}."
        )
    run_directory = RunDirectory(path.expanduser().resolve())
    settings = to_settings(read_scenario(run_directory)) | {"adversarial.test-samples": samples}
    scenario = to_scenario(settings if eps is None else settings | {"adversarial.eps": eps})
    if (reason := _explain_missing_robustness(scenario)) and (attack != "pgd" or eps is not None):
        raise FedwardError(f"{reason} Omit --attack and --eps to get the clean metrics.")
    with open_saved_model(run_directory, scenario, confirmed) as saved:
        return _evaluate_model(saved, scenario, attack, samples)


def _explain_missing_robustness(scenario: Scenario) -> str:
    if scenario.task == "regression":
        return "Robust accuracy is not defined for task = 'regression'."
    if scenario.data.name == "text" or scenario.model.hugging_face_name:
        return "Robust accuracy is not defined for text: token ids have no L∞ perturbation."
    return ""


def _select_imported_settings(settings: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in settings.items() if key.startswith(IMPORTED_GROUPS)}


def _format_confirmation(key: str, value: str) -> str:
    return f"--model {value}" if key == "model.name" else format_assignment(key, value, "--confirm")


def _evaluate_model(saved: SavedModel, scenario: Scenario, attack: str, samples: int) -> str:
    model, task, dataset, data = saved.model, saved.task, saved.dataset, scenario.data
    if not len(dataset.test):
        raise FedwardError(f"{data.path or data.name} has no test samples to attack.")
    test = task.to_tensors(dataset.test)
    inputs, labels = draw_samples(*test, samples)
    metrics = task.evaluate_model(model, inputs, labels).metrics
    lines = [f"On {len(labels):,} test samples of {scenario.data.name}:"]
    if "accuracy" in metrics:
        lines.append(f"Natural accuracy: {metrics['accuracy']:.1%}")
    for key in ("auc", "rmse", "r2"):
        if key in metrics:
            lines.append(f"{METRIC_NAMES[key] + ':':<17} {format_metric(key, metrics[key])}")
    lines.append(
        _explain_missing_robustness(scenario)
        or f"Robust accuracy:  {compute_robust_accuracy(model, *test, scenario, attack):.1%} "
        f"({attack}, eps {scenario.adversarial.eps:g})"
    )
    return "\n".join(lines)


def _load_dataset(scenario: Scenario, *, deployed: bool) -> Dataset:
    data = scenario.data
    if deployed and not data.path:
        raise FedwardError(
            "This deployment's server held no data. To test its model, set data.path in the "
            "run's scenario.toml."
        )
    return load_dataset(data.name, data.path, **scenario.get_reader_options(deployed=deployed))


def _load_model(path: Path, scenario: Scenario, dataset: Dataset, task: Task) -> nn.Module:
    name = scenario.model.name
    model = build_scenario_model(
        scenario, dataset.shape, task.output_count, needs_initial_weights=False
    )
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        # PyTorch's error message would recommend the unsafe `weights_only=False`.
        raise FedwardError(f"{path} is missing, damaged, or holds more than tensors.") from error
    # The file contains only `exchanged_names`. Frozen parameters keep their initial values.
    exchanged_names = set(task.get_array_names(model))
    frozen = {key: value for key, value in model.state_dict().items() if key not in exchanged_names}
    try:
        model.load_state_dict({**frozen, **state})
    except (AttributeError, RuntimeError, TypeError) as error:
        raise FedwardError(f"{path} does not fit model {name!r} on this data: {error}") from error
    return model
