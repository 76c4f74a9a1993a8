"""Adapts a `Defense` to Flower's classic `Strategy` interface."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

from flwr.common import EvaluateIns, FitIns, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from ..defended import Defended
from ..defense import Defense
from ..flower_apis import MESSAGE_API
from . import adapter
from .adapter import EvaluateFailures, EvaluateResults, FitFailures, FitResults, Metrics
from .options import FedAvgOptions


class DefendedFedAvg(Defended, FedAvg):
    """A `FedAvg` subclass that aggregates with `defense` instead of the weighted mean.

    Args:
        defense: The detector and the rule.
        layer_names: The arrays' names, for error messages and to identify BatchNorm statistics.
        options: The options of `FedAvg` and of `Defended`.
    """

    _other_api = MESSAGE_API

    def __init__(
        self,
        defense: Defense,
        *,
        layer_names: Sequence[str] | None = None,
        **options: Unpack[FedAvgOptions],
    ) -> None:
        super().__init__(defense, **options)
        self.layer_names = None if layer_names is None else list(layer_names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(accept_failures={self.accept_failures})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        sampled = super().configure_fit(server_round, parameters, client_manager)
        instructions = self._withhold_instructions(sampled, adapter.get_recipient)
        self._begin_round(adapter.to_arrays(parameters), self.layer_names, len(instructions))
        if instructions and (prepared := self._prepare_broadcast(server_round)):
            parameters = adapter.to_parameters(prepared.values())
            for _, instruction in instructions:
                instruction.parameters = parameters
        return instructions

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> tuple[Parameters | None, Metrics]:
        has_fatal_failure = failures and not self.accept_failures
        error_message = (
            "another client failed, and accept_failures=False" if has_fatal_failure else ""
        )
        verdict, updates = self._decide_round(
            server_round, adapter.to_replies(results, error_message)
        )
        metrics: Metrics = {}
        if (aggregate := self.fit_metrics_aggregation_fn) and (
            counts := self._get_accepted_counts(verdict, updates)
        ):
            sent = {str(proxy.cid): (proxy, fit) for proxy, fit in results}
            kept = [
                (sent[client][0], replace(sent[client][1], num_examples=math.ceil(count)))
                for client, count in counts.items()
            ]
            metrics = adapter.aggregate_with_metric_fallback(
                lambda pairs: aggregate([(fit.num_examples, fit.metrics) for _, fit in pairs]), kept
            )
        return adapter.to_fit_result(
            self._select_exchanged(verdict.model).values(), metrics, verdict
        )

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        sampled = super().configure_evaluate(server_round, parameters, client_manager)
        return self._withhold_instructions(sampled, adapter.get_recipient)

    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, Metrics]:
        aggregate = partial(super().aggregate_evaluate, server_round, failures=failures)
        valid = adapter.filter_valid_evaluations(results, self.max_examples)
        return adapter.aggregate_with_metric_fallback(aggregate, valid)
