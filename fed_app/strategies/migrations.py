"""Converts saved strategy states of older formats and versions to the current ones."""

from collections.abc import Mapping

import numpy as np

from .arrays import Array, State
from .detectors import LayerADDetector
from .detectors.layer_ad.config import CONFIG
from .rollback import Rollback
from .state import (
    TYPE_KEY,
    VERSION_KEY,
    Components,
    encode_state,
    extract_prefix,
    save_components,
    select_stateful,
)

# Format 1 states without "evidence" stored only triggers with at least this evidence.
_CERTAIN_TRIGGER_EVIDENCE = 5.6
# The typical decrease of a client's evidence from an honest update, besides the decay.
_HONEST_ROUND_DECREMENT = 7.0


def migrate_state(state: Mapping[str, Array], components: Components) -> Mapping[str, Array]:
    """Return `state` in the current format, for a strategy that consists of `components`."""
    if "roles" in state:
        state = _migrate_format_1(state, components)
    for prefix, component in select_stateful(components).items():
        arrays = extract_prefix(state, prefix)
        saved_type, version = (str(arrays.pop(key, "")) for key in (TYPE_KEY, VERSION_KEY))
        if (saved_type, version) != (type(component).__name__, "1"):
            continue
        try:
            if isinstance(component, LayerADDetector):
                arrays = migrate_layer_ad_state(arrays, component)
            elif isinstance(component, Rollback):
                arrays = _migrate_rollback_state(arrays)
            else:
                continue
        except KeyError as error:
            raise ValueError(f"the saved {prefix} lacks the array {error}") from error
        state = {**state, **encode_state(prefix, component, arrays, version=2)}
    return state


def _migrate_format_1(state: Mapping[str, Array], components: Components) -> State:
    """Add the types and versions, which format 1 lacks.

    It holds `roles`, the detector's arrays under `defense.` and the rollback's under
    `defense.undo.`. It omits the rule, whose state is left unchanged.
    """
    stateful = select_stateful(components)
    sections = {"exchange": {"roles": state["roles"]}, "detector": extract_prefix(state, "defense")}
    if "rollback" in stateful:
        sections["rollback"] = extract_prefix(state, "defense.undo")
        for key in sections["rollback"]:
            del sections["detector"][f"undo.{key}"]
    migrated = save_components({"rule": components["rule"]})
    for prefix, arrays in sections.items():
        if prefix in stateful:
            migrated |= encode_state(prefix, stateful[prefix], arrays, version=1)
        elif arrays:
            raise ValueError(f"the state has unexpected components: {prefix}")
    return migrated


def migrate_layer_ad_state(state: State, detector: LayerADDetector) -> State:
    """Convert a version 1 `state`, whose "offenses" hold each client's penalty and backoff rounds.

    A client gets the evidence that stays above the threshold for its backoff rounds, if its
    updates are honest. The edges, triggers and seed are unchanged.
    """
    defaults = {"seed": detector.state_dict()["seed"]}
    if "targets" in state:
        defaults["evidence"] = np.full(len(state["targets"]), _CERTAIN_TRIGGER_EVIDENCE)
    backoff_rounds = state["offenses"][:, 1]
    offset = _HONEST_ROUND_DECREMENT / (1 - CONFIG.evidence_decay)
    evidence = (CONFIG.evidence_threshold + offset) / CONFIG.evidence_decay**backoff_rounds - offset
    history = {
        "suspects": state["offenders"],
        "suspect_evidence": evidence,
        "suspect_causes": np.full(len(evidence), "earlier_exclusion ("),
    }
    return defaults | state | history


def _migrate_rollback_state(state: State) -> State:
    """Convert version 1, which holds the last round's weighted updates, summed by client group."""
    if not state:
        return state
    groups, shares, steps = state["parts"], state["shares"], state["steps"]
    group_sizes = np.bincount(groups)
    totals = (steps - np.outer(shares, steps.sum(axis=0))) / group_sizes[:, None]
    totals, weights = totals.astype(steps.dtype), (shares / group_sizes)[groups]
    return {
        "clients": state["clients"],
        # A group's clients share one row. A copy for each would take client count × model size.
        "totals": np.fromiter((totals[group] for group in groups), dtype=object),
        "scalars": np.pad(weights[:, None], ((0, 0), (0, 2))),
        "weight_products": np.outer(weights, weights),
        "pending": np.zeros(0),
        "attempts_left": np.array(0),
    }
