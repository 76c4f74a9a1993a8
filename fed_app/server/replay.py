"""Runs a defense on recorded rounds, without training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fed_app.config.node_ids import check_simulated_ids
from fed_app.config.scenario import Scenario
from fed_app.datasets.dataset import Split
from fed_app.datasets.population import Population, build_population
from fed_app.errors import FedwardError
from fed_app.models.scenario_model import build_scenario_model
from fed_app.server.strategy import build_strategy
from fed_app.storage.recorded_rounds import RecordedRound, read_recorded_rounds
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies import BackdoorIndicator, Updates, Verdict
from fed_app.strategies.layout import Layout, has_bounded_norm
from fed_app.strategies.replies.counts import bound_counts
from fed_app.tasks.building import build_task


@dataclass(frozen=True)
class _RecordedServer:
    """The server's side of a simulation, without nodes."""

    population: Population
    secret = b""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.population.dataset.shape

    @property
    def classes(self) -> tuple[str, ...]:
        return self.population.dataset.classes

    @property
    def anchor(self) -> Split:
        return self.population.anchor

    def get_role(self, client: str, server_round: int) -> str | None:
        return self.population.get_role(int(client), server_round)


def replay_rounds(
    run_directory: RunDirectory, scenario: Scenario
) -> Iterator[tuple[RecordedRound, Verdict]]:
    """Yield each recorded round with the verdict of `scenario`'s defense on it.

    The global models are the recorded ones, so a verdict has no effect on later replies, and
    `defense.mode` is ignored.
    """
    check_simulated_ids(scenario)
    server = _RecordedServer(build_population(scenario))
    task = build_task(scenario, server.classes)
    model = build_scenario_model(scenario, server.shape, task.output_count)
    strategy, names = build_strategy(scenario, server, model), task.get_array_names(model)
    if isinstance(strategy, BackdoorIndicator):
        raise FedwardError(
            "backdoor-indicator changes the model that clients train, so it cannot be replayed."
        )
    strategy.set_mode("enforce")
    for recorded in read_recorded_rounds(run_directory):
        replies = [r for r in recorded.replies if r.client not in strategy.defense.blocked_clients]
        max_examples = scenario.defense.max_examples or None
        updates = build_updates(replace(recorded, replies=replies), names, max_examples)
        yield recorded, strategy.defense(updates)


def build_updates(
    recorded: RecordedRound, names: Sequence[str], max_examples: int | None = None
) -> Updates:
    """Return the replies of `recorded` that have not diverged. `names` are their arrays' names."""
    replies = [r for r in recorded.replies if all(map(has_bounded_norm, r.arrays))]
    claims = np.array([reply.example_count for reply in replies], dtype=float)
    return Updates(
        Layout(recorded.global_arrays, names),
        clients=tuple(reply.client for reply in replies),
        models=[[array.ravel() for array in reply.arrays] for reply in replies],
        weights=bound_counts(claims, max_examples),
        trust=np.ones(len(replies)),
        metrics=[reply.metrics for reply in replies],
        round=recorded.round,
        claims=claims if max_examples is None else None,
    )
