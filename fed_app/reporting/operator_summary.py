"""Text about an operator's changes to a run, and about its trusted and blocked nodes."""

from collections.abc import Iterator, Mapping

import tomli_w

from fed_app.config.groups.fields import split_list
from fed_app.reporting.labels import escape_text, format_client
from fed_app.storage.changes import ROLLBACK_KEY, Change, read_changes
from fed_app.storage.data_record import read_data_record
from fed_app.storage.decision_log import read_decisions
from fed_app.storage.node_names import read_names
from fed_app.storage.run_directory import RunDirectory

# What adding an id to each setting does, and what removing one does.
NODE_ACTIONS = {
    "defense.trusted-nodes": ("trusted", "no longer trusted"),
    "defense.blocked-nodes": ("blocked", "unblocked"),
}


def describe_change(change: Change, names: Mapping[str, str], client: str | None = None) -> str:
    """Describe `change`. With `client`, omit other clients, which can leave an empty string."""
    if change.setting == ROLLBACK_KEY:
        return escape_text(f"rolled back to round {change.new} of {change.old}")
    if change.setting not in NODE_ACTIONS:
        return escape_text(f"{change.setting} changed from {change.old} to {change.new}")
    old, new = (set(split_list(ids, ",")) for ids in (change.old, change.new))
    parts = []
    for action, nodes in zip(NODE_ACTIONS[change.setting], (new - old, old - new), strict=True):
        ordered = sorted(nodes, key=lambda node: (len(node), node))
        if labels := [format_client(node, names) for node in ordered if client in (None, node)]:
            parts.append(f"{action} {', '.join(labels)}")
    return "; ".join(parts)


def describe_changes(
    run_directory: RunDirectory, *, first_round: int = 1, client: str | None = None
) -> Iterator[str]:
    """Yield a line for each change from `first_round` on, without those of other clients."""
    names = read_names(run_directory)
    for change in read_changes(run_directory):
        if change.round >= first_round and (text := describe_change(change, names, client)):
            yield f"From round {change.round}: {text}."


def describe_pending_changes(run_directory: RunDirectory) -> Iterator[str]:
    """Yield a line for each change that applies from the next round."""
    return describe_changes(run_directory, first_round=len(run_directory.read_rounds()) + 1)


def describe_nodes(run_directory: RunDirectory, last_round: int) -> Iterator[str]:
    """Yield lines with the trusted and the blocked nodes, and warn of ids that never connected."""
    defense, names = run_directory.scenario.defense, read_names(run_directory)
    groups = {"Trusted": defense.trusted_clients, "Blocked": defense.blocked_clients}
    for title, nodes in groups.items():
        if nodes:
            yield f"{title}: {', '.join(format_client(node, names) for node in nodes)}."
    if any(groups.values()):
        for decisions in read_decisions(run_directory, last_round, first_round=last_round):
            for node in map(escape_text, decisions.unseen_nodes):
                yield f"Warning: the trusted or blocked node {node} never connected. Check its id."


def describe_resume(run_directory: RunDirectory) -> str:
    """Return how to continue the run in `run_directory`, as a simulation or as a deployment."""
    if (record := read_data_record(run_directory)) and record.deployed:
        scenario = run_directory.scenario
        settings = {"out": str(run_directory.path), "resume": True, "rounds": scenario.rounds}
        return (
            "To continue, repeat the original `flwr run` with these values in its run config:\n"
            f"{tomli_w.dumps(settings)}"
            'Add defense.blocked-nodes = "ID,ID" to leave nodes out.'
        )
    return (
        f"To continue: {run_directory.resume_command}\n"
        "Add --set defense.blocked-nodes=ID,ID to leave clients out."
    )
