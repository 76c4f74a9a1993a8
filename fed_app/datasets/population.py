"""The ground truth of a simulation: each client's shard and role."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from fed_app.config.components import SHIFTS
from fed_app.config.groups.attack import Attack
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_seed
from fed_app.datasets.dataset import Dataset, Indices, Split
from fed_app.datasets.loading import load_dataset
from fed_app.datasets.partitions import (
    compute_strata,
    hold_out_samples,
    partition_by_site,
    partition_samples,
)
from fed_app.errors import FedwardError

# An attacked client is honest, but its inputs are adversarial examples.
HONEST, ATTACKED, ATTACKER = "honest", "attacked", "attacker"
# An attacker after `attack.stop`. It trains honestly, and no detection metric counts it.
FORMER_ATTACKER = "former-attacker"
POOL_SAMPLES = 64

_load_dataset_cached = lru_cache(maxsize=1)(load_dataset)


@dataclass(frozen=True, eq=False)
class Population:
    """The shards and roles, which the server and every worker derive from the scenario."""

    scenario: Scenario
    dataset: Dataset
    anchor: Split
    shards: list[Indices]
    attackers: list[int]
    attacked: frozenset[int]
    shifted: frozenset[int]

    def get_shard(self, client: int) -> Split:
        """Return the samples of `client`, with `data.shift` applied if `client` is in `shifted`."""
        shard = self.dataset.train.take_samples(self.shards[client])
        return SHIFTS[self.scenario.data.shift].load()(shard) if client in self.shifted else shard

    def sample_attacker_pool(self) -> Split:
        """Draw `POOL_SAMPLES` samples from the union of the attackers' shards."""
        return self.dataset.train.take_samples(self._pool_indices)

    @cached_property
    def _pool_indices(self) -> Indices:
        held_indices = np.concatenate([self.shards[client] for client in self.attackers])
        rng = np.random.default_rng(derive_seed(self.scenario.seed, "pool"))
        return rng.choice(held_indices, POOL_SAMPLES)

    @cached_property
    def attacker_ranks(self) -> dict[int, int]:
        """Each attacker's index in `attackers`."""
        return {client: rank for rank, client in enumerate(self.attackers)}

    def get_role(self, client: int, server_round: int) -> str:
        """Return the role of `client`. An attacker is honest in rounds before `attack.start`."""
        attack = self.scenario.attack
        if server_round >= attack.start and client in self.attacker_ranks:
            return FORMER_ATTACKER if attack.has_stopped(server_round) else ATTACKER
        return ATTACKED if client in self.attacked else HONEST

    def sample_participants(self, server_round: int) -> list[int]:
        """Draw the sorted indices of the clients that participate in `server_round`."""
        scenario = self.scenario
        rng = np.random.default_rng(derive_seed(scenario.seed, "participants", server_round))
        participants = rng.permutation(scenario.clients)[
            : scenario.count_clients(scenario.participation)
        ]
        return sorted(participants.tolist())


@lru_cache(maxsize=1)
def build_population(scenario: Scenario) -> Population:
    """Partition the data between the server and the clients, and draw the attackers."""
    data, seed = scenario.data, scenario.seed
    dataset = _load_dataset_cached(data.name, data.path, **scenario.get_reader_options())
    if dataset.classes:
        _check_attack_classes(scenario.attack, len(dataset.classes))
    held_indices, shards = _divide_samples(dataset, scenario)
    order = np.random.default_rng(derive_seed(seed, "roles")).permutation(scenario.clients).tolist()
    return Population(
        scenario,
        dataset,
        dataset.train.take_samples(held_indices),
        shards,
        attackers=order[: scenario.count_clients(scenario.attack.share)],
        attacked=frozenset(order[::-1][: scenario.count_clients(scenario.adversarial.rate)]),
        shifted=frozenset(order[::-1][: scenario.count_clients(data.shift_share)]),
    )


def _check_attack_classes(attack: Attack, class_count: int) -> None:
    """Raise unless `attack.target` and a one-to-one `attack.source` are distinct labels."""
    label_range = f"the data's labels run from 0 to {class_count - 1}"
    # The default `attack.target` is always valid, since it is taken modulo the class count.
    if attack.target not in (Attack().target, *range(class_count)):
        raise FedwardError(f"attack.target is {attack.target}, but {label_range}.")
    if attack.label_mapping != "one-to-one":
        return
    if attack.source >= class_count:
        raise FedwardError(f"attack.source is {attack.source}, but {label_range}.")
    if attack.source in (attack.get_group_target(g, class_count) for g in range(attack.groups)):
        raise FedwardError(f"attack.source = {attack.source} is also a target class.")


def _divide_samples(dataset: Dataset, scenario: Scenario) -> tuple[Indices, list[Indices]]:
    """Return the indices of the server's anchor samples, and those of each client's shard."""
    data, seed, sites = scenario.data, scenario.seed, dataset.sites
    labels = compute_strata(dataset.train.labels)
    indices = candidates = np.arange(len(labels))
    if sites is not None:
        # Each site keeps at least one sample.
        candidates = np.delete(indices, np.unique(sites, return_index=True)[1])
    # Anchor samples are held out for every defense, so shards do not depend on `defense.name`.
    held, _ = hold_out_samples(
        labels[candidates], scenario.defense.anchor_samples, derive_seed(seed, "anchor")
    )
    remaining = np.delete(indices, candidates[held])
    if sites is not None:
        parts = partition_by_site(sites[remaining], scenario.clients)
    else:
        shard_seed = derive_seed(seed, "shards")
        parts = partition_samples(
            labels[remaining],
            scenario.clients,
            data.partition,
            data.alpha,
            shard_seed,
            data.size_ratio,
        )
    # Clients are numbered by descending shard size, which a seed's results depend on.
    return candidates[held], [remaining[part] for part in sorted(parts, key=len, reverse=True)]
