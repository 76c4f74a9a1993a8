"""Divides a round's simulated clients into batches of equal cost, one message each."""

import heapq
import math
from collections.abc import Iterable, Mapping

from fed_app.attacks.attack import OmniscientAttack
from fed_app.attacks.building import build_attack
from fed_app.attacks.untargeted import GaussianAttack
from fed_app.datasets.population import ATTACKED, ATTACKER, Population

# Ray holds several copies of a reply while it is in transit.
MAX_REPLY_BYTES = 32 << 20
# The cost of loading and serializing the model, in sample passes.
CLIENT_OVERHEAD = 20


def estimate_costs(
    population: Population, clients: Iterable[int], server_round: int
) -> dict[int, int]:
    """Estimate each client's work in sample passes. An error affects only the round's duration."""
    scenario, attack = population.scenario, population.scenario.attack
    # Each PGD step is a pass, and the loss takes the clean and the adversarial batch.
    adversarial_passes = scenario.adversarial.training_step_count + 2
    epochs = scenario.train.epochs
    passes = {ATTACKED: adversarial_passes * epochs}
    if attack.is_active(server_round):
        attack_epochs = (attack.epochs or epochs) + attack.clean_epochs
        if isinstance(build_attack(scenario), OmniscientAttack | GaussianAttack):
            attack_epochs = 0
        passes[ATTACKER] = attack_epochs * (adversarial_passes if attack.cover == "train" else 1)
        # These evasions first train an honest reference model.
        passes[ATTACKER] += epochs * bool(attack.norm_limit or attack.mask or attack.stealth)
    return {
        client: CLIENT_OVERHEAD
        + passes.get(population.get_role(client, server_round), epochs)
        * len(population.shards[client])
        for client in clients
    }


def build_batches(costs: Mapping[int, int], node_count: int, model_bytes: int) -> list[list[int]]:
    """Partition the clients in `costs`, which must be positive, into batches, costliest first.

    There is one batch per node, or the smallest multiple of that which keeps each reply within
    `MAX_REPLY_BYTES`. A model above that limit travels alone.
    """
    max_size = max(MAX_REPLY_BYTES // model_bytes, 1)
    batch_count = min(node_count * math.ceil(len(costs) / (max_size * node_count)), len(costs))
    batches: list[list[int]] = [[] for _ in range(batch_count)]
    # Longest processing time first: each client joins the cheapest batch that is not full.
    open_batches = [(0, index) for index in range(batch_count)]
    for client in sorted(costs, key=costs.__getitem__, reverse=True):
        batch_cost, index = heapq.heappop(open_batches)
        batches[index].append(client)
        if len(batches[index]) < max_size:
            heapq.heappush(open_batches, (batch_cost + costs[client], index))
    return sorted(map(sorted, batches), key=lambda batch: -sum(costs[client] for client in batch))
