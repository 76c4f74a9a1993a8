"""`Guarded` for the classic API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from flwr.common import EvaluateIns, FitIns, Parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from ..detectors import Detector
from ..flower_apis import MESSAGE_API
from ..guarding import Guarding
from ..options import GuardedOptions
from ..wrappers import calibrate_noise
from . import adapter
from .adapter import EvaluateFailures, EvaluateResults, FitFailures, FitResults, Metrics


class Guarded(Guarding, Strategy):
    """Wraps a classic `strategy`, which aggregates only the replies that `detector` accepts.

    `layer_names` is as for `DefendedFedAvg`. `Guarding` describes the other parameters.
    """

    _other_api = MESSAGE_API

    def __init__(
        self,
        strategy: Strategy,
        detector: Detector | None = None,
        *,
        layer_names: Sequence[str] | None = None,
        **options: Unpack[GuardedOptions],
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(
                f"{strategy!r} is not a classic strategy; "
                "for the Message API, use fed_app.strategies.message.Guarded"
            )
        super().__init__(strategy, detector, **options)
        self.strategy = strategy
        self.layer_names = None if layer_names is None else list(layer_names)

    def __repr__(self) -> str:
        return f"Guarded({self.strategy!r})"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        sampled = self.strategy.configure_fit(server_round, parameters, client_manager)
        instructions = self._withhold_instructions(sampled, adapter.get_recipient)
        self._begin_round(adapter.to_arrays(parameters), self.layer_names, len(instructions))
        return instructions

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> tuple[Parameters | None, Metrics]:
        replies = adapter.to_replies(results)
        verdict, updates = self._decide_round(server_round, replies)
        sent = {str(proxy.cid): (proxy, fit) for proxy, fit in results}
        kept = []
        for reply in self._forward_replies(verdict, updates, replies):
            proxy, fit = sent[reply.client]
            cleaned = replace(fit.parameters, tensors=list(reply.tensors))
            kept.append((proxy, replace(fit, parameters=cleaned, num_examples=reply.num_examples)))
        tensors: dict[int, bytes] = {}
        metrics: Metrics = {}
        if kept:
            with calibrate_noise(self.strategy, len(results) + self._withheld_count, len(kept)):
                parameters, metrics = adapter.aggregate_with_metric_fallback(
                    lambda pairs: self.strategy.aggregate_fit(server_round, pairs, failures), kept
                )
            if parameters:
                layout = self._model
                is_whole = len(parameters.tensors) >= len(layout.arrays)
                indices = range(len(layout.arrays)) if is_whole else layout.exchanged
                tensors = dict(zip(indices, parameters.tensors, strict=not is_whole))
        return adapter.to_fit_result(
            self._merge_aggregate(verdict, tensors).values(), metrics, verdict
        )

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        sampled = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        return self._withhold_instructions(sampled, adapter.get_recipient)

    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, Metrics]:
        return adapter.aggregate_with_metric_fallback(
            lambda pairs: self.strategy.aggregate_evaluate(server_round, pairs, failures),
            adapter.filter_valid_evaluations(results, self.max_examples),
        )

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        return self.strategy.evaluate(server_round, parameters)
