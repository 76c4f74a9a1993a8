"""Trains a batch of simulated clients for one message, and packs their replies into one."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched

from flwr.client import Client
from flwr.common import (
    Code,
    Config,
    FitIns,
    FitRes,
    Metrics,
    NDArrays,
    Parameters,
    Status,
    parameters_to_ndarrays,
)

from fed_app.clients.simulated import (
    attribute_failure,
    build_simulated_client,
    describe_worker_device,
    parse_round_config,
)
from fed_app.config.scenario import Scenario
from fed_app.strategies.replies.wire import encode_array

# Caches that are keyed by the scenario compare an identical object much faster than an equal one.
_parse_scenario = lru_cache(maxsize=1)(Scenario.model_validate_json)


def build_batch_instruction(instruction: FitIns, clients: Sequence[int]) -> FitIns:
    """Return the instruction that makes a `SimulatedNode` run `instruction` on all `clients`."""
    return FitIns(instruction.parameters, instruction.config | {"clients": json.dumps(clients)})


class SimulatedNode(Client):
    """Hosts any client of the scenario in a message's config, and keeps no state."""

    def fit(self, ins: FitIns) -> FitRes:
        scenario = _parse_scenario(str(ins.config["scenario"]))
        global_arrays = parameters_to_ndarrays(ins.parameters)
        parameters, reports = Parameters([], ins.parameters.tensor_type), []
        numbers = json.loads(str(ins.config["clients"]))
        with attribute_failure(numbers[0]):
            device_metrics = describe_worker_device(scenario)
        replies = _fit_sequentially(scenario, numbers, global_arrays, ins.config)
        for number, (arrays, example_count, metrics) in zip(numbers, replies, strict=True):
            parameters.tensors += map(encode_array, arrays)
            reports.append((number, example_count, metrics | device_metrics))
        return FitRes(Status(Code.OK, "Success"), parameters, 0, {"reports": json.dumps(reports)})


def _fit_sequentially(
    scenario: Scenario, numbers: Sequence[int], global_arrays: NDArrays, config: Config
) -> Iterator[tuple[NDArrays, int, Metrics]]:
    for number in numbers:
        with attribute_failure(number):
            client = build_simulated_client(scenario, number, *parse_round_config(config))
            reply = client.fit(global_arrays, config)
        yield reply


def split_batch_reply(reply: FitRes) -> dict[int, FitRes]:
    """Return each client's own reply from that of a `SimulatedNode`, without copying arrays."""
    reports = json.loads(str(reply.metrics["reports"]))
    tensors, tensor_type = reply.parameters.tensors, reply.parameters.tensor_type
    models = batched(tensors, len(tensors) // len(reports), strict=True)
    return {
        number: FitRes(reply.status, Parameters(list(model), tensor_type), example_count, metrics)
        for (number, example_count, metrics), model in zip(reports, models, strict=True)
    }
