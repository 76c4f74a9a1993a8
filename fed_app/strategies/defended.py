"""The API-independent part of a strategy: reply validation, defense, verdict and state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from logging import INFO, WARNING
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from flwr.common import log

from .arrays import Array, State
from .defense import Defense
from .exchange import Exchange
from .flower_apis import FlowerApi
from .layout import Layout
from .migrations import migrate_state
from .operable import BLOCKED, Operable
from .options import describe_unknown_options
from .replies.counts import bound_counts
from .replies.deltas import DELTA_SIGNS, ReplyFormat, apply_deltas
from .replies.subset import find_majority
from .replies.validation import Reply, ReplyValidator, get_natural_sort_key
from .rules.rule import TooFewRepliesError
from .state import Components, load_components, save_components
from .updates import Updates
from .verdict import ClientVerdict, Mode, Verdict, join_reasons


class Defended(Operable):
    """Base class of the strategies of both Flower APIs.

    Args:
        defense: The detector and the rule.
        max_examples: The cap on reported example counts. Default: see `bound_counts`.
        exchanged_arrays: Names or indices of the arrays that clients return. See `Exchange`.
        reply_format: "weights", "deltas" (trained minus global) or "negated-deltas".
        mode: "enforce", or "monitor" to aggregate as `Mean` does and only record the decisions.
            Default: the mode of `defense`, which is "enforce".
        blocked_clients: Ids of clients that get no instruction and are never aggregated.
        options: Keyword arguments for the Flower base class.
    """

    _other_api: ClassVar[FlowerApi]

    def __init__(
        self,
        defense: Defense,
        *,
        max_examples: float | None = None,
        exchanged_arrays: Sequence[str | int] | None = None,
        reply_format: ReplyFormat = "weights",
        mode: Mode | None = None,
        blocked_clients: Iterable[str | int] = (),
        **options: Any,
    ) -> None:
        self._other_api.reject_options(type(self).__name__, options)
        if reply_format not in DELTA_SIGNS:
            raise ValueError(f"reply_format must be in {list(DELTA_SIGNS)}, not {reply_format!r}")
        if max_examples is not None and not max_examples > 0:
            raise ValueError(f"max_examples must be positive, not {max_examples}")
        try:
            super().__init__(**options)
        except TypeError:
            if message := describe_unknown_options(type(self), options):
                raise TypeError(message) from None
            raise
        self.defense = defense
        self.max_examples = max_examples
        self.verdict: Verdict | None = None
        self.reply_format = reply_format
        self._exchange = Exchange(exchanged_arrays)
        self._sampled_count = 0
        self._is_model_checked = False
        self._initialize_controls(mode, blocked_clients)

    if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelled attributes from mypy.

        def __getattr__(self, name: str) -> Any:
            if name in self._other_api.methods:
                raise AttributeError(self._other_api.describe_mismatch(type(self).__name__, name))
            return object.__getattribute__(self, name)

    @property
    def _components(self) -> Components:
        return {"exchange": self._exchange, **self.defense.components}

    def state_dict(self) -> State:
        """Return the state of all components, as arrays that `np.savez` stores without pickle."""
        return save_components(self._components)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restore a result of `state_dict`, or of `np.load` on a saved one.

        Raises `ValueError` if a component's type or version differs from the saved one.
        """
        try:
            load_components(self._components, migrate_state(state, self._components))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} cannot load this state: {error}") from error

    def _begin_round(
        self, arrays: Sequence[Array], names: Sequence[str] | None, sampled_count: int
    ) -> None:
        # In the first round, a `sampled_count` below the rule's minimum is a configuration error.
        # In later rounds, clients can lower `sampled_count`, so the check is skipped.
        if self._exchange.roles is None and sampled_count > 2:
            try:
                self.defense.rule.check_client_count(sampled_count)
            except TooFewRepliesError as error:
                advice = f"lower {error.option}, or raise the minimum sampled per round"
                raise ValueError(f"{type(self).__name__}: {error}; {advice}") from None
        self._exchange.update_model(arrays, names)
        self._sampled_count = sampled_count
        if not self._is_model_checked:
            self.defense.check_model(self._model)
            self._is_model_checked = True

    def _prepare_broadcast(self, server_round: int) -> dict[int, Array]:
        """Apply `Detector.prepare_model`. Return the new arrays to send, by index, if any."""
        layout, detector = self._model, self.defense.detector
        arrays = detector.prepare_model(layout, server_round) if detector else None
        if arrays is None:
            return {}
        self._exchange.layout = Layout(arrays, layout.names, layout.roles, layout.exchanged)
        return {index: arrays[index] for index in self._exchange.sent_indices}

    @property
    def _model(self) -> Layout:
        if self._exchange.layout is None:
            raise RuntimeError(
                "the global model is not set: "
                "call configure_fit or configure_train before aggregating"
            )
        return self._exchange.layout

    def _validate_replies(
        self, server_round: int, replies: Sequence[Reply]
    ) -> tuple[list[tuple[Reply, list[Array]]], dict[str, str]]:
        """Call `ReplyValidator.validate_replies`, and convert each valid reply to full weights."""
        voter_count = max(self._sampled_count, len(replies))
        self._exchange.infer_structure(self._model, replies, voter_count)
        validator = ReplyValidator(self._model)
        accepted, rejected = validator.validate_replies(replies)
        # Only round 1 raises, so that invalid replies cannot abort a run in later rounds.
        error_message = find_majority(validator.structural_errors.values(), voter_count)
        if server_round == 1 and not accepted and error_message:
            advice = ". If clients return a subset of the arrays, list it in exchanged_arrays"
            raise ValueError(
                f"{type(self).__name__} rejected every reply of round 1: {error_message}"
                + (advice if " arrays instead of " in error_message else "")
            )
        if sign := DELTA_SIGNS[self.reply_format]:
            accepted = [
                (reply, apply_deltas(self._model, arrays, sign)) for reply, arrays in accepted
            ]
        return accepted, rejected

    def _select_exchanged(self, model: Sequence[Array]) -> dict[int, Array]:
        """Return the exchanged arrays of `model`, keyed by array index."""
        return {index: model[index] for index in self._model.exchanged}

    def _decide_round(self, server_round: int, replies: Sequence[Reply]) -> tuple[Verdict, Updates]:
        """Validate `replies`, apply the defense, and log and store the verdict."""
        self._warn_of_unseen_clients(reply.client for reply in replies)
        blocked = self.defense.blocked_clients.intersection(reply.client for reply in replies)
        replies = [reply for reply in replies if reply.client not in blocked]
        accepted, rejected = self._validate_replies(server_round, replies)
        claims = np.array([float(reply.num_examples) for reply, _ in accepted])
        updates = Updates(
            self._model,
            clients=tuple(reply.client for reply, _ in accepted),
            models=[arrays for _, arrays in accepted],
            weights=bound_counts(claims, self.max_examples),
            trust=np.ones(len(accepted)),
            metrics=[reply.metrics for reply, _ in accepted],
            round=server_round,
            rejected=len(rejected),
            claims=claims if self.max_examples is None else None,
        )
        verdict, updates = self.defense.decide_round(updates)
        records = [
            ClientVerdict(client, 0.0, True, np.nan, reason)
            for client, reason in (rejected | dict.fromkeys(blocked, BLOCKED)).items()
        ]
        for record, claim, count in zip(verdict.clients, claims, updates.weights, strict=True):
            if count < claim:
                bounded = f"example_count_capped (num_examples={claim:g}, max_examples={count:g})"
                record = replace(record, reason=join_reasons([record.reason, bounded]))
            records.append(record)
        records.sort(key=lambda record: get_natural_sort_key(record.client))
        self.verdict = verdict = replace(verdict, clients=tuple(records))
        self._verdict_history.add_verdict(verdict)
        is_abnormal = verdict.note or rejected or all(record.excluded for record in records)
        log(WARNING if is_abnormal else INFO, "%s, %s", type(self).__name__, verdict)
        return verdict, updates

    @staticmethod
    def _get_accepted_counts(verdict: Verdict, updates: Updates) -> dict[str, float]:
        """Return the capped example count of each client that was not excluded."""
        excluded = set(verdict.excluded)
        counts = zip(updates.clients, updates.weights.tolist(), strict=True)
        return {client: count for client, count in counts if client not in excluded}
