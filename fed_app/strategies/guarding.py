"""The API-independent part of `Guarded`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from logging import WARNING
from typing import Any

import numpy as np
from flwr.common import log

from .arrays import Array
from .buffers import aggregate_buffers, sanitize_buffer
from .defended import Defended
from .defense import Defense
from .detectors import Detector, LayerADDetector
from .detectors.layer_ad.detector import DEFAULT_FALSE_POSITIVE_RATE, DEFAULT_MAX_CLIENTS
from .layout import Role
from .output_layer import OutputLayerOption
from .probe import Probe
from .replies import wire
from .replies.deltas import DELTA_SIGNS, compute_delta, infer_reply_format, resembles_delta
from .replies.subset import select_tensors
from .replies.validation import Reply
from .rules import BoundedMeanRule
from .updates import AnchorFn, Updates
from .verdict import Verdict
from .wrappers import find_privacy_wrappers


class Guarding(Defended):
    """Applies reply validation, `detector` and norm clipping before `strategy` aggregates.

    `strategy` receives only the accepted replies, in client order, in the model's dtypes, clipped,
    and with capped example counts. In monitor mode it receives every valid reply, unclipped.

    Args:
        strategy: The wrapped Flower strategy.
        detector: Default: a `LayerADDetector`.
        max_norm_ratio: The bound on an update's norm, as a multiple of the median norm.
        forward_buffers: Whether `strategy` also aggregates buffers. Default: only if it is a
            differential privacy wrapper, since a server optimizer can make a variance negative.
        probe, anchor_fn, trusted_clients, false_positive_rate, adversarial_training, output_layer,
            max_clients, seed: Options of the default detector, as for `LayerAD`.
        options: See `Defended`.
    """

    def __init__(
        self,
        strategy: object,
        detector: Detector | None = None,
        *,
        max_norm_ratio: float = 3.0,
        forward_buffers: bool | None = None,
        probe: Probe | None = None,
        anchor_fn: AnchorFn | None = None,
        trusted_clients: Iterable[str | int] = (),
        false_positive_rate: float = DEFAULT_FALSE_POSITIVE_RATE,
        adversarial_training: bool = False,
        output_layer: OutputLayerOption = None,
        max_clients: int = DEFAULT_MAX_CLIENTS,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if detector is None:
            detector = LayerADDetector(
                probe=probe,
                anchor_fn=anchor_fn,
                trusted_clients=trusted_clients,
                false_positive_rate=false_positive_rate,
                adversarial_training=adversarial_training,
                output_layer=output_layer,
                max_clients=max_clients,
                seed=seed,
            )
        elif (
            probe
            or anchor_fn
            or trusted_clients
            or adversarial_training
            or false_positive_rate != DEFAULT_FALSE_POSITIVE_RATE
            or (output_layer, max_clients, seed) != (None, DEFAULT_MAX_CLIENTS, None)
        ):
            raise TypeError(
                "probe, anchor_fn, trusted_clients, false_positive_rate, adversarial_training, "
                "output_layer, max_clients and seed configure the default detector, so they cannot "
                "be combined with detector: pass them to its constructor"
            )
        self._clipping_rule = BoundedMeanRule(max_norm_ratio=max_norm_ratio)
        super().__init__(Defense(detector, self._clipping_rule), **options)
        self._is_private = bool(find_privacy_wrappers(strategy))
        self.forward_buffers = self._is_private if forward_buffers is None else forward_buffers
        self._is_format_confirmed = self.reply_format != "weights"

    def _begin_round(
        self, arrays: Sequence[Array], names: Sequence[str] | None, sampled_count: int
    ) -> None:
        detector = self.defense.detector
        if detector and detector.changes_model():
            raise TypeError(
                f"{type(detector).__name__} changes the global model before each round, which "
                "Guarded leaves to the wrapped strategy: use DefendedFedAvg instead"
            )
        super()._begin_round(arrays, names, sampled_count)

    def _forward_replies(
        self, verdict: Verdict, updates: Updates, replies: Sequence[Reply]
    ) -> Iterator[Reply]:
        """Yield the accepted replies for the wrapped strategy, with only the exchanged arrays."""
        weights = {record.client: record.weight for record in verdict.clients}
        shares = np.array([weights[client] for client in updates.clients])
        kept, shares = updates.select_rows(np.flatnonzero(shares)), shares[shares > 0]
        if not len(kept):
            self._check_excluded_replies(updates)
            return
        # `counts` equals `kept.weights` if all accepted clients have the same trust.
        counts = (shares / (shares / kept.weights).max()).tolist()
        layout, scales = self._model, [1.0] * len(kept)
        if verdict.mode == "enforce":
            scales = self._clipping_rule.compute_scales(kept).tolist()
        buffer_indices = [i for i in layout.exchanged if layout.roles[i] is not Role.WEIGHT]
        # The buffers in `verdict.model` depend on every client, so forwarding them to a
        # differential privacy wrapper would break its per-client sensitivity bound.
        source = layout.arrays if self.forward_buffers else verdict.model
        buffers = {index: self._encode_array(index, source[index]) for index in buffer_indices}
        # Flower's privacy wrappers accept only floats, so a frozen array is sent as a zero update.
        frozen = {
            index: wire.encode_array(
                layout.arrays[index].astype(np.float64) * (self.reply_format == "weights")
            )
            for index in buffer_indices
            if self._is_frozen(index)
        }
        outliers = aggregate_buffers(kept, shares)[1] if self.forward_buffers else set()
        replies_by_client = {reply.client: reply for reply in replies}
        for row, (client, model) in enumerate(zip(kept.clients, kept.models, strict=True)):
            if self._is_private and not kept.norms()[row]:
                # Flower's privacy wrappers divide by the update's norm.
                log(WARNING, "Client %s's update is zero, so it was not forwarded", client)
                continue
            reply, count = replies_by_client[client], counts[row]
            tensors = select_tensors(reply.tensors, reply.names, layout) | buffers
            if self.forward_buffers and row not in outliers:
                for index in buffer_indices:
                    values = sanitize_buffer(layout, index, model[index])
                    tensors[index] = self._encode_array(index, values)
            for layer in kept.layers:
                values, base = model[layer], kept.get_global_layer(layer)
                if scales[row] < 1:
                    values = base + scales[row] * (values - base)
                # A clipped or converted array needs re-encoding.
                if not isinstance(values.base, bytes):
                    tensors[layer] = self._encode_array(layer, values)
            is_integer = np.isclose(count, round(count), rtol=1e-12, atol=0)
            yield replace(
                reply,
                tensors=list((tensors | frozen).values()),
                names=None,
                num_examples=round(count) if is_integer else count,
            )

    def _is_frozen(self, index: int) -> bool:
        """Return whether buffer `index` is an integer array under a privacy wrapper.

        Clipping and noise require floats, so the clients' values are not forwarded.
        """
        return self._is_private and self._model.arrays[index].dtype.kind != "f"

    def _encode_array(self, index: int, values: Array) -> bytes:
        """Serialize new `values` of the model's array `index` in the clients' `reply_format`."""
        if sign := DELTA_SIGNS[self.reply_format]:
            values = compute_delta(self._model.arrays[index], values, sign)
        return wire.encode_array(self._model.cast_array(index, values))

    def _merge_aggregate(self, verdict: Verdict, tensors: Mapping[int, bytes]) -> dict[int, Array]:
        """Return the new global arrays by model index, given the wrapped strategy's `tensors`.

        If `tensors` is empty, return the previous global arrays.
        """
        layout = self._model
        model, exchanged = list(layout.arrays), set(layout.exchanged)
        for index, tensor in tensors.items():
            if layout.roles[index] is Role.WEIGHT or index not in exchanged:
                model[index] = layout.cast_array(index, wire.decode_array(tensor))
            elif self.forward_buffers:
                if not self._is_frozen(index):
                    model[index] = sanitize_buffer(layout, index, wire.decode_array(tensor))
            else:
                model[index] = verdict.model[index]
        if tensors and not self._is_format_confirmed:
            self._check_reply_format(verdict.model, model)
        self.verdict = replace(verdict, model=model)
        return {index: model[index] for index in tensors or self._exchange.sent_indices}

    def _check_excluded_replies(self, updates: Updates) -> None:
        """Raise or warn if all replies were excluded and resemble deltas instead of weights."""
        if self._is_format_confirmed or 2 * len(updates) <= self._sampled_count:
            return
        if all(resembles_delta(self._model, model) for model in updates.models):
            message = (
                "every reply was excluded, and is closer to zero than to the global model: "
                'if clients send deltas, pass reply_format="deltas" or "negated-deltas" to Guarded'
            )
            if updates.round == 1:
                raise ValueError(message)
            log(WARNING, message)

    def _check_reply_format(self, mean_reply: Sequence[Array], aggregate: Sequence[Array]) -> None:
        """Raise `ValueError` if the wrapped strategy treats the replies as deltas."""
        reply_format = infer_reply_format(self._model, mean_reply, aggregate)
        if reply_format not in (None, "weights"):
            raise ValueError(
                "the strategy inside Guarded applies the replies as deltas, but Guarded reads "
                f'them as weights: pass reply_format="{reply_format}"'
            )
        self._is_format_confirmed = reply_format == "weights"
