"""`Guarded` for the Message API."""

from collections.abc import Iterable
from logging import INFO
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from ..detectors import Detector
from ..flower_apis import CLASSIC_API
from ..guarding import Guarding
from ..options import GuardedOptions
from ..wrappers import calibrate_noise, get_setting
from . import adapter
from .auxiliary import AuxiliaryRecords


class Guarded(Guarding, Strategy):
    """Wraps a Message API `strategy`, which aggregates only the replies that `detector` accepts.

    `weighted_by_key` and `arrayrecord_key` default to those of `strategy`. `Guarding` describes the
    other parameters.
    """

    _other_api = CLASSIC_API

    def __init__(
        self,
        strategy: Strategy,
        detector: Detector | None = None,
        *,
        weighted_by_key: str | None = None,
        arrayrecord_key: str | None = None,
        **options: Unpack[GuardedOptions],
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(
                f"{strategy!r} is not a Message-API strategy; "
                "for the classic API, use fed_app.strategies.Guarded"
            )
        super().__init__(strategy, detector, **options)
        self.strategy = strategy
        self.weighted_by_key = weighted_by_key or get_setting(
            strategy, "weighted_by_key", "num-examples"
        )
        self.arrayrecord_key = arrayrecord_key or get_setting(strategy, "arrayrecord_key", "arrays")
        self._auxiliary = AuxiliaryRecords(is_forwarded=True)

    def summary(self) -> None:
        names = type(self.strategy).__name__, type(self.defense.detector).__name__
        log(INFO, "\t├──> %s, guarded by %s", *names)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = self.strategy.configure_train(server_round, arrays, config, grid)
        messages = self._withhold_instructions(sampled, adapter.get_recipient)
        self._begin_round(adapter.to_arrays(arrays), list(arrays), len(messages))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        successful, failed = adapter.partition_by_error(replies)
        sent = {str(message.metadata.src_node_id): message for message in successful}
        decoded = adapter.to_replies(
            successful,
            self._model.names,
            weighted_by_key=self.weighted_by_key,
            arrayrecord_key=self.arrayrecord_key,
            auxiliary=self._auxiliary,
            sampled_count=self._sampled_count,
        )
        verdict, updates = self._decide_round(server_round, decoded)
        layout, arrays, metrics = self._model, None, None
        if kept := list(self._forward_replies(verdict, updates, decoded)):
            messages = [sent[reply.client] for reply in kept]
            models = [
                adapter.to_record(layout, zip(layout.exchanged, reply.tensors, strict=True))
                for reply in kept
            ]
            records = adapter.replace_models(
                [message.content for message in messages],
                models,
                layout.names,
                self.arrayrecord_key,
            )
            counts = [reply.num_examples for reply in kept]
            messages = adapter.harmonize_messages(messages, counts, self.weighted_by_key, records)
            reply_count = len(successful) + self._withheld_count
            with calibrate_noise(self.strategy, reply_count, len(kept)):
                arrays, metrics = self.strategy.aggregate_train(server_round, messages + failed)
        tensors = {
            index: arrays[name].data
            for index, name in enumerate(layout.names)
            if arrays and name in arrays
        }
        model = adapter.encode_model(layout, self._merge_aggregate(verdict, tensors))
        return model, adapter.add_exclusion_metrics(metrics, verdict)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        sampled = self.strategy.configure_evaluate(server_round, arrays, config, grid)
        return self._withhold_instructions(sampled, adapter.get_recipient)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        valid = adapter.filter_valid_evaluations(replies, self.weighted_by_key, self.max_examples)
        return self.strategy.aggregate_evaluate(server_round, valid)
