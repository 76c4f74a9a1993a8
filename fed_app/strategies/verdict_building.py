"""Assembles a `Verdict` from the results of a detector and a rule."""

from dataclasses import replace

import numpy as np

from .buffers import assemble_model
from .detectors import Detection
from .rules import Combination
from .updates import Updates
from .verdict import ClientVerdict, Correlation, Verdict, join_reasons

PEER_COUNT = 3


def build_verdict(
    updates: Updates, detection: Detection, result: tuple[Updates, Combination] | None, note: str
) -> Verdict:
    """Build the verdict from `detection` and the rule's `result`, and aggregate the buffers."""
    count, model = len(updates), list(updates.layout.arrays)
    shares, scores = np.zeros(count), np.full(count, np.nan)
    reasons = [[reason] for reason in detection.reasons or [""] * count]
    if result:
        kept, combination = result
        rows = np.flatnonzero(detection.trust)
        shares[rows] = combination.shares
        if combination.scores is not None:
            scores[rows] = combination.scores
        for row, reason in zip(rows, combination.reasons or (), strict=False):
            reasons[row].append(reason)
        model, outliers = assemble_model(combination.layers, kept, combination.shares)
        for outlier in outliers:
            reasons[rows[outlier]].append("outlier_batch_norm_statistics_ignored")
    if detection.scores is not None:
        scores = detection.scores
    graph, return_counts = detection.correlation, detection.rounds_to_return
    correlation = None if graph is None else Correlation(updates.clients, graph)
    signals, peers = _list_signals(detection), correlation and list_peers(correlation)
    records = tuple(
        ClientVerdict(
            client,
            weight=share,
            excluded=not share,
            score=score,
            reason=join_reasons(reasons[row]) or ("" if share else note),
            signals=signals[row],
            peers=peers[row] if peers else {},
            rounds_to_return=None if return_counts is None else int(return_counts[row]),
        )
        for row, (client, share, score) in enumerate(
            zip(updates.clients, shares.tolist(), scores.tolist(), strict=True)
        )
    )
    return Verdict(updates.round, model, records, correlation, note, triggers=detection.triggers)


def merge_monitored(applied: Verdict, enforced: Verdict) -> Verdict:
    """Return the model and the weights of `applied`, with the findings of `enforced`."""
    records = tuple(
        replace(
            decision,
            weight=record.weight,
            excluded=record.excluded,
            reason=record.reason,
            if_enforced=decision,
        )
        for record, decision in zip(applied.clients, enforced.clients, strict=True)
    )
    note = "; ".join(
        filter(None, [applied.note, enforced.note and f"if enforced: {enforced.note}"])
    )
    return replace(enforced, model=applied.model, clients=records, note=note, mode="monitor")


def _list_signals(detection: Detection) -> list[dict[str, float]]:
    columns = {code: values.tolist() for code, values in (detection.signals or {}).items()}
    return [
        {code: values[row] for code, values in columns.items()}
        for row in range(len(detection.trust))
    ]


def list_peers(correlation: Correlation) -> list[dict[str, float]]:
    """Return the `PEER_COUNT` most correlated other clients of each client."""
    clients, matrix = correlation
    distances = np.where(np.isnan(matrix) | np.eye(len(clients), dtype=bool), np.inf, -matrix)
    count = min(PEER_COUNT, len(clients))
    nearest = np.argpartition(distances, range(count), axis=1)[:, :count]
    return [
        {clients[j]: float(matrix[i, j]) for j in columns if np.isfinite(distances[i, j])}
        for i, columns in enumerate(nearest.tolist())
    ]
