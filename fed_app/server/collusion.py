"""The shared computations of simulated attackers: crafted replies and the optimized trigger."""

from collections.abc import Sequence

import numpy as np
from flwr.common import FitIns, FitRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.client_proxy import ClientProxy

from fed_app.attacks.attack import TRIGGER_STATE_KEY, AttackContext, OmniscientAttack
from fed_app.attacks.backdoor import build_trigger_context
from fed_app.attacks.building import build_attack
from fed_app.attacks.optimized_trigger import INITIAL_VALUE, PatchOptimizer
from fed_app.config.scenario import Scenario
from fed_app.datasets.population import ATTACKER, Population, build_population
from fed_app.errors import FedwardError
from fed_app.models.scenario_model import build_scenario_model
from fed_app.server.federation import Results
from fed_app.tasks.building import build_task


def update_trigger_state(
    scenario: Scenario,
    server_round: int,
    instructions: Sequence[tuple[ClientProxy, FitIns]],
    state: bytes,
) -> bytes:
    """Continue the `optimized` trigger from `state`, and add the new state to `instructions`.

    The state holds each group's patch as float32, and is empty for any other trigger. A patch
    changes only in an attack round in which a member of its group participates.
    """
    attack = scenario.attack
    if attack.trigger != "optimized":
        return b""
    population = build_population(scenario)
    ranks = population.attacker_ranks
    received_models = {
        ranks[int(proxy.cid)] % attack.groups: instruction.parameters
        for proxy, instruction in instructions
        if int(proxy.cid) in ranks and attack.is_active(server_round)
    }
    shape = population.dataset.shape
    patches = np.full((attack.groups, *shape), INITIAL_VALUE, np.float32)
    if state:
        patches.flat = np.frombuffer(state, np.float32)
    for group, parameters in received_models.items():
        task = build_task(scenario, population.dataset.classes)
        model = build_scenario_model(
            scenario, shape, task.output_count, needs_initial_weights=False
        )
        task.set_arrays(model, parameters_to_ndarrays(parameters))
        context = AttackContext(
            scenario=scenario,
            task=task,
            model=model,
            server_round=server_round,
            client_number=population.attackers[group],
            rank=group,
            pool=population.sample_attacker_pool(),
            trigger_state=patches.tobytes(),
        )
        try:
            optimizer = PatchOptimizer(build_trigger_context(context), **attack.trigger_arguments)
        except (TypeError, ValueError) as error:
            raise FedwardError(f"Cannot build attack.trigger = 'optimized': {error}") from error
        patches[group] = optimizer.optimize_patch()[0].numpy()
    state = patches.tobytes()
    for _, instruction in instructions:
        instruction.config[TRIGGER_STATE_KEY] = state
    return state


def craft_colluding_replies(population: Population, instruction: FitIns, results: Results) -> None:
    """Replace the attackers' parameters in `results`, if `attack.name` is an omniscient attack."""
    settings, server_round = population.scenario.attack, int(instruction.config["round"])
    attack = build_attack(population.scenario)
    if not isinstance(attack, OmniscientAttack) or not settings.is_active(server_round):
        return
    attackers: list[FitRes] = []
    honest: list[FitRes] = []
    for proxy, reply in sorted(results, key=lambda result: result[0].cid):
        is_attacker = population.get_role(int(proxy.cid), server_round) == ATTACKER
        (attackers if is_attacker else honest).append(reply)
    if not attackers or not honest:
        return
    models = [parameters_to_ndarrays(reply.parameters) for reply in honest]
    crafted = parameters_to_ndarrays(instruction.parameters)
    indices = [index for index, array in enumerate(crafted) if array.dtype.kind == "f"]
    layers = (np.stack([model[index] - crafted[index] for model in models]) for index in indices)
    for index, update in zip(indices, attack.craft_updates(layers, len(attackers)), strict=True):
        crafted[index] = crafted[index] + settings.scale * update
    for reply in attackers:
        reply.parameters = ndarrays_to_parameters(crafted)
