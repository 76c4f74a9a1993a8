"""Checks the ids in `defense.trusted-nodes` and `defense.blocked-nodes`."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches

from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError

# Flower's node ids are random 64-bit numbers, so two are practically never this similar.
MIN_TYPO_SIMILARITY = 0.8


def check_simulated_ids(scenario: Scenario) -> None:
    """Raise unless each id is a client's number, and some client is not blocked."""
    for key, node in _list_ids(scenario):
        if not _is_number_below(node, scenario.clients):
            raise FedwardError(
                f"{key} has {node!r}, but the clients' ids are 0 to {scenario.clients - 1}. "
                "Give ids, not names, with commas between them."
            )
    if len(set(scenario.defense.blocked_clients)) == scenario.clients:
        raise FedwardError("defense.blocked-nodes leaves no client to train.")


def check_deployed_ids(scenario: Scenario, known_nodes: Collection[str] = ()) -> None:
    """Raise if an id is malformed, or is unknown and resembles one of `known_nodes`."""
    for key, node in _list_ids(scenario):
        if not _is_number_below(node, 2**64):
            raise FedwardError(
                f"{key} has {node!r}. Give node ids, as `flwr supernode list` shows them, "
                "with commas between them."
            )
        if node not in known_nodes and (match := find_similar_id(node, known_nodes)):
            raise FedwardError(
                f"{key} has {node}, which has never connected. Did you mean {match}?"
            )


def find_similar_id(text: str, known_ids: Collection[str]) -> str:
    """Return the element of `known_ids` of which `text` is probably a typo, or ""."""
    return next(iter(get_close_matches(text, known_ids, 1, MIN_TYPO_SIMILARITY)), "")


def _list_ids(scenario: Scenario) -> Iterator[tuple[str, str]]:
    yield from (("defense.trusted-nodes", node) for node in scenario.defense.trusted_clients)
    yield from (("defense.blocked-nodes", node) for node in scenario.defense.blocked_clients)


def _is_number_below(text: str, limit: int) -> bool:
    # Ids are compared as text, so "07" would not match client 7.
    return text.isdecimal() and len(text) <= 20 and text == str(int(text)) and int(text) < limit
