"""The round loop of one run, which resumes from the checkpoint if there is one."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from fed_app.models.scenario_model import build_scenario_model
from fed_app.server.collusion import update_trigger_state
from fed_app.server.defenses import DefenseStrategy
from fed_app.server.federation import Federation
from fed_app.server.recorder import Outcome, Recorder, is_evaluation_round
from fed_app.server.recording import record_replies
from fed_app.server.server_step import ServerStep
from fed_app.server.strategy import build_strategy, count_anchor_samples, get_sent_parameters
from fed_app.server.weight_average import WeightAverage
from fed_app.storage.checkpoints import Arrays
from fed_app.storage.data_record import DataRecord, store_data_record
from fed_app.storage.history import list_past_rounds, rewrite_defense_states
from fed_app.storage.run_directory import CHECKPOINT_FILE, RunDirectory
from fed_app.strategies import Defense, Detector
from fed_app.strategies.state import omit_updates
from fed_app.tasks.building import build_task
from fed_app.tasks.task import FROZEN_DIGEST_KEY


class RunLogger(Protocol):
    """Callbacks through which `run_rounds` logs its progress."""

    def log_columns(self, record: DataRecord) -> None:
        """Log the dataset's label and feature columns, before the first round."""

    def log_round(self, row: Mapping[str, Any]) -> None:
        """Log a deployment's latest row of `rounds.csv`."""

    def log_stall(self, server_round: int) -> None:
        """Log that every client was excluded in `server_round`."""


def run_rounds(
    run_directory: RunDirectory, federation: Federation, logger: RunLogger | None = None
) -> None:
    """Run the remaining rounds of the scenario in `run_directory`, and write its results."""
    scenario = run_directory.scenario
    task = build_task(scenario, federation.classes)
    is_resumed = (run_directory.path / CHECKPOINT_FILE).exists()
    model = build_scenario_model(
        scenario, federation.shape, task.output_count, needs_initial_weights=not is_resumed
    )
    strategy = build_strategy(scenario, federation, model)
    recorder = Recorder(run_directory, federation, model)
    arrays, completed_rounds = task.get_arrays(model), 0
    server_step = ServerStep(scenario.server_lr, arrays, task.get_array_names(model))
    weight_average = WeightAverage(scenario.ema_decay, arrays, task.get_array_names(model))
    if checkpoint := recorder.load_checkpoint():
        arrays, completed_rounds = list(checkpoint.model.values()), checkpoint.round
        strategy.load_state_dict(checkpoint.defense)
        if completed_rounds not in list_past_rounds(run_directory):
            state = omit_updates(strategy.defense.components, strategy.state_dict())
            recorder.keep_last_round(replace(checkpoint, defense=state))
    parameters = ndarrays_to_parameters(arrays)
    trigger_state = checkpoint.trigger_state if checkpoint else b""
    average = list(checkpoint.average.values()) if checkpoint else []
    store_data_record(run_directory, federation.data_record)
    if logger:
        logger.log_columns(federation.data_record)

    outcome = None
    for server_round in range(completed_rounds + 1, scenario.rounds + 1):
        start_time = time.perf_counter()
        try:
            client_manager = _build_client_manager(federation.sample_participants(server_round))
            instructions = strategy.configure_fit(server_round, parameters, client_manager)
            parameters = get_sent_parameters(strategy, instructions, parameters)
            if federation.simulated:
                trigger_state = update_trigger_state(
                    scenario, server_round, instructions, trigger_state
                )
            if recorder.frozen_digest and not federation.simulated:
                for _, instruction in instructions:
                    instruction.config[FROZEN_DIGEST_KEY] = recorder.frozen_digest
            collect_replies = federation.send_instructions(instructions)
        finally:
            # Record the previous round's `outcome` concurrently with the clients' training.
            if outcome:
                recorder.record_round(outcome)
        results, failures = collect_replies()
        if scenario.record_rounds:
            record_replies(run_directory, federation, instructions[0][1], results)
        aggregate, _ = strategy.aggregate_fit(server_round, results, [])
        parameters = server_step.apply_aggregate(parameters, aggregate)
        reported_metrics = {proxy.cid: reply.metrics for proxy, reply in results}
        # Free `results` before the next round's replies are allocated, to lower peak memory.
        del results
        assert strategy.verdict is not None
        if server_round == scenario.rounds:
            # Remove client updates from the final checkpoint, which users share with the results.
            strategy.defense.finish()
        accepted_clients = [
            record.client for record in strategy.verdict.clients if not record.excluded
        ]
        arrays = parameters_to_ndarrays(parameters)
        average = weight_average.add_model(average, arrays, server_round)
        evaluated = ndarrays_to_parameters(average) if average else parameters
        node_metrics = (
            federation.evaluate_on_clients(server_round, evaluated, accepted_clients)
            if is_evaluation_round(scenario, server_round)
            else {}
        )
        state = strategy.state_dict()
        outcome = Outcome(
            server_round,
            arrays,
            average,
            strategy.verdict,
            state,
            omit_updates(strategy.defense.components, state),
            reported_metrics,
            failures,
            node_metrics,
            time.perf_counter() - start_time,
            trigger_state=trigger_state,
        )
        del state
        if not (federation.simulated and accepted_clients):
            # Record `outcome` now, since the next round can block on offline nodes or fail to
            # start.
            recorder.record_round(outcome)
            outcome = None
        if logger and not federation.simulated:
            logger.log_round(run_directory.read_rounds()[-1])
        if not accepted_clients:
            if logger:
                logger.log_stall(server_round)
            recorder.check_progress(server_round)
    if outcome:
        recorder.record_round(outcome)
    _finish_past_rounds(run_directory, strategy)
    recorder.finish_run(count_anchor_samples(scenario, federation))


def _finish_past_rounds(run_directory: RunDirectory, strategy: DefenseStrategy) -> None:
    """Delete from the kept rounds what a custom `finish` deletes from the last one."""

    def finish_state(state: Arrays) -> Arrays:
        strategy.load_state_dict(state)
        defense.finish()
        return omit_updates(defense.components, strategy.state_dict())

    defense = strategy.defense
    has_custom_finish = defense.detector and type(defense.detector).finish is not Detector.finish
    if has_custom_finish or type(defense).finish is not Defense.finish:
        rewrite_defense_states(run_directory, finish_state)


def _build_client_manager(participants: Sequence[ClientProxy]) -> SimpleClientManager:
    """Register only `participants`, because Flower's own sampling is unseeded."""
    client_manager = SimpleClientManager()
    for proxy in participants:
        client_manager.register(proxy)
    return client_manager
