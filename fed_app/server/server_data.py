"""A deployed server's run directory, secret, anchor samples and test set."""

import secrets
from pathlib import Path

import numpy as np

from fed_app.config.components.defenses import SAMPLE_BASED_DEFENSES
from fed_app.config.node_ids import check_deployed_ids
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_secret_seed
from fed_app.config.settings import Settings, to_scenario
from fed_app.datasets.dataset import Dataset, Split
from fed_app.datasets.loading import load_dataset
from fed_app.datasets.partitions import compute_strata
from fed_app.datasets.schema import describe_scenario, list_feature_names
from fed_app.errors import FedwardError
from fed_app.server.defenses import check_defense
from fed_app.storage import checkpoints
from fed_app.storage.claiming import claim_run
from fed_app.storage.data_record import DataRecord
from fed_app.storage.run_directory import RunDirectory
from fed_app.tasks.regression import compute_label_statistics

SIMULATION_KEY_PREFIXES = (
    "attack.",
    "data.partition",
    "data.alpha",
    "data.size-ratio",
    "data.shift",
    "data.site-column",
)
# A resumed run may change `ADJUSTABLE_KEYS`, since their values depend on node availability.
ADJUSTABLE_KEYS = ("clients", "min-replies", "round-timeout")
SECRET_BYTES = 32


def create_run_directory(settings: Settings, out: Path | None, *, resume: bool) -> RunDirectory:
    """Validate `settings` for a deployment, then create or reopen the directory `out`."""
    deployed_settings = {
        key: value for key, value in settings.items() if not key.startswith(SIMULATION_KEY_PREFIXES)
    }
    scenario = to_scenario(deployed_settings)
    _validate_scenario(scenario)
    check_defense(scenario)
    if scenario.task == "regression" and not scenario.data.label_std:
        scenario = to_scenario(deployed_settings | _compute_label_settings(scenario))
    return claim_run(scenario, out, resume=resume, adjustable=ADJUSTABLE_KEYS)


def load_secret(run_directory: RunDirectory) -> bytes:
    """Return the checkpoint's secret, or generate one. Unlike `seed`, it is never sent to nodes."""
    checkpoint = checkpoints.recover_checkpoint(run_directory)
    return (checkpoint.secret if checkpoint else b"") or secrets.token_bytes(SECRET_BYTES)


def _compute_label_settings(scenario: Scenario) -> Settings:
    """Return `data.label-mean` and `data.label-std`, computed from the server's labels.

    All nodes standardize their labels with these two values.
    """
    data = scenario.data
    if not data.path:
        raise FedwardError(
            "A regression server without data.path needs data.label-mean and data.label-std: "
            "rough values in the labels' units, with which all nodes standardize their labels."
        )
    dataset = load_dataset(data.name, data.path, **scenario.get_reader_options(deployed=True))
    mean, std = compute_label_statistics(dataset.train.labels)
    return {"data.label-mean": mean, "data.label-std": std}


def _validate_scenario(scenario: Scenario) -> None:
    defense = scenario.defense
    if scenario.data.name == "fashion-mnist-sample":
        raise FedwardError(
            "data.name is 'fashion-mnist-sample', the demo's data, but this SuperLink has real "
            "nodes. Set data.name to the format of their data, such as 'npz', 'folder' or 'csv'."
        )
    if scenario.record_rounds:
        raise FedwardError(
            "record-rounds needs a simulation: it would store every node's model on the server."
        )
    if defense.name == "oracle":
        raise FedwardError("defense.name = 'oracle' needs a simulation, which knows the attackers.")
    if defense.name in SAMPLE_BASED_DEFENSES and not scenario.data.path:
        raise FedwardError(
            f"defense.name = {defense.name!r} needs samples on the server: set data.path."
        )
    if scenario.min_replies > scenario.clients:
        raise FedwardError(
            f"min-replies is {scenario.min_replies}, but clients is only {scenario.clients}."
        )
    check_deployed_ids(scenario)


def load_server_data(scenario: Scenario, secret: bytes) -> tuple[Dataset, DataRecord]:
    """Load the anchor samples, as the training split, and the test split from `data.path`.

    Both splits are empty if `data.path` is not set.
    """
    data = scenario.data
    options = scenario.get_reader_options(deployed=True)
    if not data.path:
        classes, shape = describe_scenario(scenario)
        empty_split = Split(
            np.empty((0, *shape), np.int64 if data.name == "text" else np.float32),
            np.empty(0, np.int64 if classes else np.float32),
        )
        columns, categories = options["columns"], dict(options["categories"])
        record = DataRecord(
            deployed=True,
            label_column=data.label_column,
            feature_columns=columns,
            feature_names=tuple(list_feature_names(columns, categories)) if columns else (),
        )
        return Dataset(empty_split, empty_split, classes), record
    dataset = load_dataset(data.name, data.path, **options)
    # Sampled round-robin across classes, so that the anchor is as balanced as the data allows.
    labels = compute_strata(dataset.train.labels)
    rng = np.random.default_rng(derive_secret_seed(secret, "anchor"))
    ranks_in_class = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        ranks_in_class[labels == label] = rng.permutation(np.count_nonzero(labels == label))
    anchor = np.argsort(ranks_in_class, kind="stable")[: scenario.defense.anchor_samples]
    record = DataRecord.from_dataset(dataset, deployed=True)
    return Dataset(dataset.train.take_samples(anchor), dataset.test, dataset.classes), record
