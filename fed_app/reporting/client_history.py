"""Joins a run's records into each client's history, for `fedward explain` and the report."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError
from fed_app.reporting.labels import escape_text, format_client
from fed_app.storage.checkpoints import read_checkpoint
from fed_app.storage.decision_log import (
    FLAGGED_DECISIONS,
    WOULD_EXCLUDE,
    get_decision,
    read_decisions,
)
from fed_app.storage.round_ranges import format_rounds
from fed_app.storage.run_directory import CHECKPOINT_FILE, RunDirectory

SHOWN_COUNT = 3  # The signals and the correlated clients that a summary names.
HISTORY_COLUMNS = ("Round", "Decision", "Score", "Weight", "Main signals", "Reason")


@dataclass(frozen=True)
class ClientRound:
    """A row of `clients.csv`, with its evidence from `decisions.jsonl`."""

    round: int
    decision: str
    score: float | None
    weight: float
    reason: str
    signals: Mapping[str, float] = field(default_factory=dict)
    peers: Mapping[str, float] = field(default_factory=dict)
    rounds_to_return: int | None = None

    @property
    def is_flagged(self) -> bool:
        return self.decision in FLAGGED_DECISIONS


type History = Sequence[ClientRound]


def read_histories(
    run_directory: RunDirectory, clients: Collection[str], last_round: int
) -> dict[str, list[ClientRound]]:
    """Return the rounds of each of `clients` up to `last_round`. This writes nothing."""
    entries: dict[str, dict[int, ClientRound]] = {client: {} for client in clients}
    for row in run_directory.read_clients(last_round):
        if row["client"] in entries:
            entries[row["client"]][int(row["round"])] = ClientRound(
                int(row["round"]),
                get_decision(row),
                float(row["score"]) if row["score"] else None,
                float(row["weight"] or 0),
                row["reason"].removeprefix(WOULD_EXCLUDE),
            )
    has_decisions = False
    for decisions in read_decisions(run_directory, last_round):
        has_decisions = True
        for client in entries.keys() & decisions.clients.keys():
            if entry := entries[client].get(decisions.round):
                evidence = decisions.clients[client]
                entries[client][decisions.round] = replace(
                    entry,
                    signals=dict(zip(decisions.signal_codes, evidence.signals, strict=False)),
                    peers=evidence.peers,
                    rounds_to_return=evidence.rounds_to_return,
                )
    if not has_decisions:
        for client, peers in _read_last_peers(run_directory, clients, last_round).items():
            if entry := entries[client].get(last_round):
                entries[client][last_round] = replace(entry, peers=peers)
    return {client: list(rounds.values()) for client, rounds in entries.items()}


def count_completed_rounds(run_directory: RunDirectory) -> int:
    """Return the checkpoint's round, since an interrupted run can have rows of the next one."""
    with suppress(FedwardError):
        return read_checkpoint(run_directory.path / CHECKPOINT_FILE, sections=()).round
    return len(run_directory.read_rounds())


def read_last_graph(run_directory: RunDirectory, last_round: int) -> dict[str, np.ndarray]:
    """Return the checkpoint's correlation graph if it is readable and that of `last_round`."""
    with suppress(FedwardError):
        checkpoint = read_checkpoint(run_directory.path / CHECKPOINT_FILE, ["graph"])
        if checkpoint.round == last_round:
            return checkpoint.graph
    return {}


def _read_last_peers(
    run_directory: RunDirectory, clients: Collection[str], last_round: int
) -> dict[str, dict[str, float]]:
    """An earlier release's run has only the last round's correlations."""
    if not (graph := read_last_graph(run_directory, last_round)):
        return {}
    ids, matrix = graph["clients"].tolist(), np.nan_to_num(graph["correlation"])
    return {
        client: _select_highest({p: v for p, v in zip(ids, row, strict=True) if p != client})
        for client, row in zip(ids, matrix, strict=True)
        if client in clients
    }


def compute_mean_signals(history: History) -> dict[str, float]:
    """Return each signal's mean contribution over the flagged rounds, or else over all rounds."""
    return _average_values([entry.signals for entry in _select_relevant(history)])


def describe_decisions(history: History) -> str:
    """Return the rounds of each decision, as in `kept in 1-2; excluded in 3-5`."""
    rounds = defaultdict(list)
    for entry in history:
        rounds[entry.decision].append(entry.round)
    return "; ".join(f"{decision} in {format_rounds(each)}" for decision, each in rounds.items())


def describe_signals(signals: Mapping[str, float]) -> str:
    """Name the signals with the highest positive contributions."""
    highest = _select_highest(signals).items()
    return ", ".join(
        f"{escape_text(code)} {value:+.1f}" for code, value in highest if value >= 0.05
    )


def describe_peers(history: History, names: Mapping[str, str]) -> str:
    """Name the most correlated clients in the last flagged round, or else in the last round."""
    entries = [entry for entry in _select_relevant(history) if entry.peers]
    if not entries:
        return ""
    peers = (f"{format_client(p, names)}: {value:.2f}" for p, value in entries[-1].peers.items())
    return f"{', '.join(peers)}, in round {entries[-1].round}"


def describe_return(client: str, history: History, scenario: Scenario) -> str:
    """Say whether `client` is accepted now, and otherwise when it can return."""
    if client in scenario.defense.blocked_clients:
        return "Blocked, until it is removed from defense.blocked-nodes."
    if client in scenario.defense.trusted_clients and scenario.defense.name == "layer-ad":
        return "Trusted: the detector has no evidence against it, and does not exclude it."
    if not (history := [entry for entry in history if entry.decision != "absent"]):
        return "It has not replied in any round."
    if not history[-1].is_flagged:
        return f"Accepted in its last round, {history[-1].round}."
    # A round without a valid reply does not change the evidence.
    counts = [e.rounds_to_return for e in history if e.rounds_to_return is not None]
    if counts and counts[-1]:
        outcome = "Accepted again"
        if scenario.defense.mode == "monitor":
            outcome = "Kept only by monitor mode. The defense would accept it again"
        return (
            f"{outcome} within {counts[-1]} round{'s' * (counts[-1] > 1)} in which it takes "
            "part, if its updates add no evidence."
        )
    if counts:
        return "The detector has too little evidence to exclude it, so a valid reply is accepted."
    return "The run has no record of when it can return."


def format_history_rows(history: History) -> list[list[str]]:
    """Return a row of `HISTORY_COLUMNS` for each round of `history`."""
    return [
        [
            str(entry.round),
            entry.decision,
            "" if entry.score is None else f"{entry.score:.3g}",
            f"{entry.weight:.3f}",
            describe_signals(entry.signals),
            escape_text(entry.reason),
        ]
        for entry in history
    ]


def _select_relevant(history: History) -> History:
    return [e for e in history if e.is_flagged and (e.signals or e.peers)] or history


def _average_values(mappings: Sequence[Mapping[str, float]]) -> dict[str, float]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: fmean(mapping[key] for mapping in mappings if key in mapping) for key in keys}


def _select_highest(values: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda item: -item[1])[:SHOWN_COUNT])
