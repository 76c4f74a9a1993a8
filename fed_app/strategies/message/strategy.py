"""Adapts a `Defense` to the `Strategy` interface of Flower's Message API."""

from collections.abc import Iterable
from logging import INFO
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from ..defended import Defended
from ..defense import Defense
from ..flower_apis import CLASSIC_API
from . import adapter
from .auxiliary import AuxiliaryRecords
from .options import StrategyOptions


class DefendedFedAvg(Defended, FedAvg):
    """A `FedAvg` subclass that aggregates with `defense` instead of the weighted mean.

    `options` are those of `FedAvg` and of `Defended`.
    """

    _other_api = CLASSIC_API

    def __init__(self, defense: Defense, **options: Unpack[StrategyOptions]) -> None:
        super().__init__(defense, **options)
        self._auxiliary = AuxiliaryRecords(is_forwarded=False)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = super().configure_train(server_round, arrays, config, grid)
        messages = self._withhold_instructions(sampled, adapter.get_recipient)
        self._begin_round(adapter.to_arrays(arrays), list(arrays), len(messages))
        if messages and (prepared := self._prepare_broadcast(server_round)):
            arrays = adapter.encode_model(self._model, prepared)
            for message in messages:
                message.content[self.arrayrecord_key] = arrays
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        successful, failed = adapter.partition_by_error(replies)
        for message in failed:
            log(INFO, "Node %s failed: %r", message.metadata.src_node_id, message.error.reason)
        key = self.weighted_by_key
        decoded = adapter.to_replies(
            successful,
            self._model.names,
            weighted_by_key=key,
            arrayrecord_key=self.arrayrecord_key,
            auxiliary=self._auxiliary,
            sampled_count=self._sampled_count,
        )
        verdict, updates = self._decide_round(server_round, decoded)
        metrics = None
        if counts := self._get_accepted_counts(verdict, updates):
            sent = {
                reply.client: message for reply, message in zip(decoded, successful, strict=True)
            }
            kept = [sent[client] for client in counts]
            arrays = [adapter.get_records(message.content, ArrayRecord) for message in kept]
            kept = adapter.harmonize_messages(kept, list(counts.values()), key, arrays)
            metrics = self.train_metrics_aggr_fn([message.content for message in kept], key)
        model = adapter.encode_model(self._model, self._select_exchanged(verdict.model))
        return model, adapter.add_exclusion_metrics(metrics, verdict)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = super().configure_evaluate(server_round, arrays, config, grid)
        return self._withhold_instructions(sampled, adapter.get_recipient)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid = adapter.filter_valid_evaluations(replies, self.weighted_by_key, self.max_examples)
        return super().aggregate_evaluate(server_round, valid)
