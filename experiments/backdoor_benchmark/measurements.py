"""Computes LayerAD's statistics on the recorded rounds of the tuning cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fed_app.datasets.population import ATTACKER, build_population
from fed_app.evaluation.backdoor import build_backdoor_test
from fed_app.models.scenario_model import build_scenario_model
from fed_app.server.probe import torch_probe
from fed_app.server.replay import build_updates
from fed_app.storage.recorded_rounds import RecordedReply, read_recorded_rounds
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies.arrays import Mask
from fed_app.strategies.detectors.layer_ad.detector import DEFAULT_MAX_CLIENTS
from fed_app.strategies.detectors.layer_ad.measurement import Measurement, SignalSet
from fed_app.tasks.building import build_task

from .cases import Case

EFFECT_SAMPLE_COUNT = 100


@dataclass(frozen=True)
class LabeledRound:
    """A round's statistics, with the ground truth for each client."""

    measurement: Measurement
    clients: tuple[str, ...]
    is_attacker: Mask
    is_atypical: Mask  # Honest, with shifted inputs or an adversarial loss, or omitted.
    is_attack_active: bool


@dataclass(frozen=True)
class LabeledRun:
    """`effect` is the median ASR gap between the attackers' and the honest mean model, or 1."""

    index: int
    case: Case
    rounds: list[LabeledRound]
    effect: float


def measure_run(index: int, case: Case, path: Path) -> LabeledRun:
    """Return the statistics of tuning case `index`, which is recorded in `path`."""
    run_directory = RunDirectory(path)
    effect = _measure_effect(run_directory) if case.kind == "backdoor" else 1.0
    return LabeledRun(index, case, list(_measure_rounds(run_directory, case, index)), effect)


def _measure_rounds(run_directory: RunDirectory, case: Case, seed: int) -> Iterator[LabeledRound]:
    scenario = run_directory.scenario
    population = build_population(scenario)
    task = build_task(scenario, population.dataset.classes)
    model = build_scenario_model(scenario, population.dataset.shape, task.output_count)
    names, (inputs, labels) = task.get_array_names(model), task.to_tensors(population.anchor)
    probe = torch_probe(model, inputs, labels, array_names=names, task=scenario.task)
    signals = SignalSet(
        probe=probe, anchor_fn=None, output_layer=None, max_clients=DEFAULT_MAX_CLIENTS
    )
    omitted_honest = [] if case.family else population.attackers
    atypical = list(map(str, [*population.shifted, *population.attacked, *omitted_honest]))
    for recorded in read_recorded_rounds(run_directory):
        updates = build_updates(recorded, names)
        if not len(updates):
            break  # The model has diverged.
        attackers = [reply.client for reply in recorded.replies if reply.role == ATTACKER]
        rng = np.random.default_rng([seed, recorded.round - 1])
        yield LabeledRound(
            signals.measure_round(updates, (), rng),
            updates.clients,
            np.isin(updates.clients, attackers) & bool(case.family),
            np.isin(updates.clients, atypical),
            scenario.attack.is_active(recorded.round),
        )


def _measure_effect(run_directory: RunDirectory) -> float:
    scenario = run_directory.scenario
    dataset = build_population(scenario).dataset
    task = build_task(scenario, dataset.classes)
    model = build_scenario_model(scenario, dataset.shape, task.output_count)
    step = max(len(dataset.test) // EFFECT_SAMPLE_COUNT, 1)
    inputs, labels = task.to_tensors(dataset.test)
    test = build_backdoor_test(scenario, task, inputs[::step], labels[::step])

    def compute_asr(replies: list[RecordedReply]) -> float:
        assert test is not None
        weights = [reply.example_count for reply in replies]
        stacks = map(np.array, zip(*(reply.arrays for reply in replies), strict=True))
        task.set_arrays(model, [np.average(s, 0, weights).astype(s.dtype) for s in stacks])
        return test.compute_metrics(model)["asr"]

    gaps = []
    for recorded in read_recorded_rounds(run_directory):
        attackers = [reply for reply in recorded.replies if reply.role == ATTACKER]
        honest = [reply for reply in recorded.replies if reply.role != ATTACKER]
        if attackers and honest and scenario.attack.is_active(recorded.round):
            gaps.append(compute_asr(attackers) - compute_asr(honest))
    return float(np.median(gaps)) if gaps else 0.0
