"""The state protocol: each stateful component saves arrays under its own prefix.

Each prefix also has the keys `__type__` and `__version__`, which are validated on
load. `migrations.py` converts older formats.
"""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from .arrays import Array, State

TYPE_KEY = "__type__"
VERSION_KEY = "__version__"


class Stateful:
    """Base class of detectors and rules. To persist state, override the `state_dict` methods.

    `load_state_dict` must accept the result of `state_dict`.
    """

    # Increment `state_version` when `load_state_dict` cannot read an earlier `state_dict`.
    state_version: ClassVar[int] = 1
    # If true, `omit_updates` empties the state, so `load_state_dict` must accept an empty one.
    stores_updates: ClassVar[bool] = False

    def state_dict(self) -> State:
        """Return a copy of the state, as arrays that `np.savez` stores without pickle."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Replace the state with a result of `state_dict`."""


type Components = Mapping[str, Stateful | None]


def select_stateful(components: Components) -> dict[str, Stateful]:
    """Return the `components` that override `state_dict`, even if their state is empty."""
    return {
        prefix: component
        for prefix, component in components.items()
        if component is not None and type(component).state_dict is not Stateful.state_dict
    }


def encode_state(prefix: str, component: Stateful, arrays: State, version: int) -> State:
    """Return `arrays`, the type of `component` and `version`, with `prefix` on every key."""
    header = {TYPE_KEY: np.array(type(component).__name__), VERSION_KEY: np.array(version)}
    return {f"{prefix}.{key}": array for key, array in (arrays | header).items()}


def extract_prefix(state: Mapping[str, Array], prefix: str) -> State:
    """Return the entries of `state` under `prefix`, with the prefix removed from their keys."""
    start = prefix + "."
    return {key.removeprefix(start): state[key] for key in state if key.startswith(start)}


def save_components(components: Components) -> State:
    """Return the state of all stateful `components`, each under its key as the prefix."""
    state: State = {}
    for prefix, component in select_stateful(components).items():
        state |= encode_state(prefix, component, component.state_dict(), component.state_version)
    return state


def omit_updates(components: Components, state: State) -> State:
    """Return `state` without the arrays of the `components` that store clients' updates."""
    prefixes = tuple(f"{p}." for p, each in components.items() if each and each.stores_updates)
    return {
        key: array
        for key, array in state.items()
        if not key.startswith(prefixes) or key.endswith((TYPE_KEY, VERSION_KEY))
    }


def load_components(components: Components, state: Mapping[str, Array]) -> None:
    """Load `state` into `components`, after validating every component's type and version."""
    stateful = select_stateful(components)
    if unexpected := {key.partition(".")[0] for key in state} - stateful.keys():
        raise ValueError(f"the state has unexpected components: {', '.join(sorted(unexpected))}")
    sections = {prefix: extract_prefix(state, prefix) for prefix in stateful}
    for prefix, component in stateful.items():
        saved_type, version = (sections[prefix].pop(key, None) for key in (TYPE_KEY, VERSION_KEY))
        expected_type = type(component).__name__
        if str(saved_type) != expected_type:
            raise ValueError(f"the saved {prefix} has type {saved_type}, expected {expected_type}")
        if version != component.state_version:
            raise ValueError(
                f"the saved {expected_type} has state_version={version}, "
                f"expected {component.state_version}"
            )
    for prefix, component in stateful.items():
        try:
            component.load_state_dict(sections[prefix])
        except KeyError as error:
            raise ValueError(f"the saved {prefix} lacks the array {error}") from error
