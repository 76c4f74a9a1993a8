"""Evaluates each round's model and verdict, and writes the results."""

import csv
import json
import math
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from statistics import fmean
from typing import Any

import numpy as np
import torch
from flwr.common import Metrics, NDArrays
from torch import nn

from fed_app.clients.simulated import DEVICE_KEY
from fed_app.config.components import STANDARD
from fed_app.config.components.losses import is_adversarial_loss
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.evaluation.backdoor import build_backdoor_test
from fed_app.evaluation.detection import (
    compute_monitor_metrics,
    compute_round_metrics,
    compute_run_metrics,
)
from fed_app.evaluation.robustness import compute_robust_accuracy
from fed_app.server.decisions import build_round_decisions, build_verdict_cells
from fed_app.server.federation import Federation
from fed_app.server.reported_metrics import compute_mean_loss
from fed_app.storage import checkpoints
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.history import keep_round
from fed_app.storage.run_directory import (
    CLIENTS_FILE,
    EVIDENCE_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    SUMMARY_FILE,
    RunDirectory,
)
from fed_app.storage.stalls import check_progress, find_stalled_rounds
from fed_app.storage.summary_metrics import compute_history_metrics
from fed_app.storage.sweep_results import belongs_to_sweep
from fed_app.strategies import Verdict
from fed_app.tasks.building import build_task

REPORT_SAMPLE_COUNT = 8


def is_evaluation_round(scenario: Scenario, server_round: int) -> bool:
    """Return whether `server_round` is final or matches `evaluation-interval` or `test-every`."""
    intervals = filter(None, [scenario.evaluation_interval, scenario.adversarial.test_every])
    return server_round == scenario.rounds or any(server_round % step == 0 for step in intervals)


@dataclass(frozen=True, eq=False)
class Outcome:
    """A round's results: the new model, the defense's verdict and state, and reported metrics."""

    round: int
    arrays: NDArrays
    average: NDArrays  # The moving average of `arrays`, or empty if `ema-decay` is 0.
    verdict: Verdict
    defense_state: checkpoints.Arrays
    history_state: checkpoints.Arrays  # `defense_state` without the clients' updates.
    reported_metrics: Mapping[str, Metrics]
    failures: Mapping[str, str]
    node_metrics: Mapping[str, float | None]
    seconds: float
    trigger_state: bytes = b""  # The simulated attackers' `optimized` trigger, if they have one.


class Recorder:
    """Writes the results of one run to `run_directory`."""

    def __init__(
        self, run_directory: RunDirectory, federation: Federation, model: nn.Module
    ) -> None:
        self._run_directory = run_directory
        self._federation = federation
        self._model = model
        self._scenario = scenario = run_directory.scenario
        self._task = build_task(scenario, federation.classes)
        self.frozen_digest = self._task.compute_frozen_digest(model)
        self._inputs, self._labels = self._task.to_tensors(federation.test)
        self._client_devices: set[str] = set()
        # A sweep's runs are reproducible, and the budget would apply to each of them.
        is_in_sweep = belongs_to_sweep(run_directory)
        self._history_bytes = 0 if is_in_sweep else int(scenario.history_megabytes * 1e6)
        self._backdoor_test = None
        # In a deployment, the server has no access to an attacker's trigger.
        if federation.simulated:
            self._backdoor_test = build_backdoor_test(
                scenario, self._task, self._inputs, self._labels
            )

    def load_checkpoint(self) -> checkpoints.Checkpoint | None:
        """Return the last checkpoint. Raise if `simulated` or the frozen digest has changed."""
        checkpoint = checkpoints.recover_checkpoint(self._run_directory)
        if checkpoint:
            with (self._run_directory.path / CLIENTS_FILE).open(
                encoding="utf-8", newline=""
            ) as file:
                was_simulated = bool(next(csv.DictReader(file))["role"])
            if was_simulated != self._federation.simulated:
                kind = "simulation" if was_simulated else "deployment"
                raise FedwardError(f"{self._run_directory.path} holds a {kind}. Resume it as one.")
            if self._scenario.ema_decay and not checkpoint.average:
                raise FedwardError(
                    f"ema-decay is {self._scenario.ema_decay}, but the checkpoint in "
                    f"{self._run_directory.path} has no average. Restore ema-decay = 0."
                )
            self._task.check_frozen_digest(self._model, checkpoint.frozen_digest)
        return checkpoint

    def record_round(self, outcome: Outcome) -> None:
        """Evaluate `outcome`, and commit its metrics and checkpoint."""
        self._task.set_arrays(self._model, outcome.average or outcome.arrays)
        clients = list(self._build_client_rows(outcome))
        if self._federation.simulated:  # A deployed node's claim about its device is unverified.
            reports = outcome.reported_metrics.values()
            self._client_devices.update(str(report.get(DEVICE_KEY, "cpu")) for report in reports)
        losses = [
            outcome.reported_metrics[row["client"]].get("train_loss")
            for row in clients
            if not row["excluded"]
        ]
        average_losses = _compute_finite_mean if self._federation.simulated else compute_mean_loss
        metrics = {
            "round": outcome.round,
            "train_loss": average_losses(losses),
            "seconds": outcome.seconds,
            **outcome.node_metrics,
            **self._compute_model_metrics(outcome.round, outcome.trigger_state),
            **(compute_round_metrics(clients) if all(row["role"] for row in clients) else {}),
        }
        if outcome.verdict.mode == "monitor":
            metrics |= compute_monitor_metrics(clients)
        graph = {}
        if (correlation := outcome.verdict.correlation) is not None:
            graph = {"correlation": correlation.matrix, "clients": np.array(correlation.clients)}
        names = self._task.get_array_names(self._model)
        checkpoint = checkpoints.Checkpoint(
            outcome.round,
            dict(zip(names, outcome.arrays, strict=True)),
            outcome.defense_state,
            graph,
            secret=self._federation.secret,
            frozen_digest=self.frozen_digest,
            trigger_state=outcome.trigger_state,
            average=dict(zip(names, outcome.average, strict=False)),
        )
        defense = self._scenario.defense
        nodes = *defense.trusted_clients, *defense.blocked_clients
        unseen_nodes = [node for node in nodes if not self._federation.has_seen_node(node)]
        decisions = build_round_decisions(outcome.verdict, unseen_nodes)
        checkpoints.commit_round(self._run_directory, checkpoint, metrics, clients, decisions)
        self.keep_last_round(replace(checkpoint, defense=outcome.history_state))

    def keep_last_round(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Add `checkpoint`, which is of the last committed round, to the run's history."""
        lengths = checkpoints.measure_tables(self._run_directory)
        keep_round(self._run_directory, replace(checkpoint, lengths=lengths), self._history_bytes)

    def check_progress(self, last_round: int) -> list[int]:
        """Return the stalled rounds up to `last_round`. Raise if training has stalled."""
        stalled = find_stalled_rounds(self._run_directory, last_round)
        check_progress(stalled, last_round, self._scenario.rounds)
        return list(stalled)

    def _build_client_rows(self, outcome: Outcome) -> Iterator[dict[str, Any]]:
        verdicts = {
            record.client: build_verdict_cells(record) for record in outcome.verdict.clients
        }
        for client, reason in outcome.failures.items():
            verdicts[client] = {"excluded": True, "weight": 0.0, "reason": reason}
        for client, verdict in verdicts.items():
            role = self._federation.get_role(client, outcome.round)
            loss = outcome.reported_metrics.get(client, {}).get("declared_loss")
            verdict["declared"] = loss if is_adversarial_loss(loss) else STANDARD
            yield {"round": outcome.round, "client": client, "role": role, **verdict}

    def _compute_model_metrics(self, server_round: int, trigger_state: bytes) -> dict[str, float]:
        if not (len(self._labels) and is_evaluation_round(self._scenario, server_round)):
            return {}
        evaluation = self._task.evaluate_model(self._model, self._inputs, self._labels)
        metrics = {**evaluation.metrics, "loss": evaluation.loss}
        if self._backdoor_test:
            metrics |= self._backdoor_test.compute_metrics(self._model, trigger_state)
        if self._scenario.is_robustness_round(server_round):
            metrics["robust_accuracy"] = compute_robust_accuracy(
                self._model, self._inputs, self._labels, self._scenario
            )
        return metrics

    def finish_run(self, anchor_samples: int) -> None:
        """Write the model and `EVIDENCE_FILE`, then the summary, which marks the run finished."""
        checkpoint = checkpoints.recover_checkpoint(self._run_directory)
        assert checkpoint is not None
        stalled_rounds = self.check_progress(checkpoint.round)
        arrays = checkpoint.average or checkpoint.model
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._task.set_arrays(self._model, list(arrays.values()))
        with write_atomically(self._run_directory.path / MODEL_FILE) as file:
            torch.save(state, file)
        evidence = dict(checkpoint.graph)
        if self._backdoor_test:
            clean, triggered = self._backdoor_test.build_examples(
                self._model, REPORT_SAMPLE_COUNT, checkpoint.trigger_state
            )
            evidence |= {"clean": clean.numpy(), "triggered": triggered.numpy()}
        with write_atomically(self._run_directory.path / EVIDENCE_FILE, private=True) as file:
            np.savez_compressed(file, allow_pickle=False, **evidence)
        rounds = self._run_directory.read_rounds()
        summary = {
            "format": FORMAT_VERSION,
            **rounds[-1],
            **compute_run_metrics(rounds),
            **compute_history_metrics(self._run_directory),
            "total_seconds": round(sum(row["seconds"] for row in rounds), 3),
            "anchor_samples": anchor_samples,
            "stalled_rounds": stalled_rounds,
            "label_column": self._federation.data_record.label_column,
            "feature_columns": self._federation.data_record.feature_columns,
            "classes": self._federation.classes,
            **self._compute_task_details(),
            "versions": {name: version(name) for name in ("fedward", "flwr", "torch", "numpy")},
            "hardware": _describe_hardware(
                next(self._model.parameters()).device, self._client_devices
            ),
        }
        if self.frozen_digest:
            summary["frozen_digest"] = self.frozen_digest
        if not self._federation.simulated:
            summary |= {"deployed": True, "tested_by": "server" if len(self._labels) else "nodes"}
        with write_atomically(self._run_directory.path / SUMMARY_FILE) as file:
            file.write(json.dumps(summary, indent=2).encode())

    def _compute_task_details(self) -> dict[str, Any]:
        if not len(self._labels):
            return {"confusion": None}
        return self._task.evaluate_model(self._model, self._inputs, self._labels).details


def _compute_finite_mean(losses: Iterable[object]) -> float | None:
    finite = [loss for loss in losses if isinstance(loss, float) and math.isfinite(loss)]
    return fmean(finite) if finite else None


def _describe_hardware(device: torch.device, client_devices: set[str]) -> dict[str, Any]:
    server_device = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": ", ".join(sorted(client_devices)) or server_device,
        "server_device": server_device,
    }
