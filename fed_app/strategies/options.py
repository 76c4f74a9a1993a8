"""The keyword arguments that strategies of both Flower APIs share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from inspect import getfullargspec, isfunction
from typing import TypedDict

from .output_layer import OutputLayerOption
from .probe import Probe
from .replies.deltas import ReplyFormat
from .updates import AnchorFn
from .verdict import Mode


class ReplyOptions(TypedDict, total=False):
    """The keyword arguments of every strategy, documented in `Defended`."""

    max_examples: float | None
    exchanged_arrays: Sequence[str | int] | None
    reply_format: ReplyFormat
    mode: Mode | None
    blocked_clients: Iterable[str | int]


class GuardedOptions(ReplyOptions, total=False):
    """The keyword arguments of `Guarded` in both APIs, documented in `Guarding`."""

    max_norm_ratio: float
    forward_buffers: bool | None
    probe: Probe | None
    anchor_fn: AnchorFn | None
    trusted_clients: Iterable[str | int]
    false_positive_rate: float
    adversarial_training: bool
    output_layer: OutputLayerOption
    max_clients: int
    seed: int | None


def describe_unknown_options(strategy_class: type, options: Iterable[str]) -> str:
    """Return an error message for the `options` that no constructor accepts, or ""."""
    known_names: set[str] = set()
    for base in strategy_class.__mro__:
        if isfunction(constructor := vars(base).get("__init__")):
            specification = getfullargspec(constructor)
            known_names.update(specification.args[1:], specification.kwonlyargs)
    messages = []
    for name in sorted(set(options) - known_names):
        matches = get_close_matches(name, known_names, n=1)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        messages.append(f"{strategy_class.__name__} has no option {name!r}.{suggestion}")
    return " ".join(messages)
