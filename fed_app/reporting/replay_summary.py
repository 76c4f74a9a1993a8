"""Scores a defense on a run's recorded rounds, for `fedward replay`."""

from pathlib import Path

from fed_app.config.components import STANDARD
from fed_app.config.settings import Settings, to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.evaluation.detection import compute_round_metrics, compute_run_metrics
from fed_app.server.replay import replay_rounds
from fed_app.storage.import_guard import (
    allow_component_imports,
    check_code_confirmed,
    check_import_locations,
    get_code_settings,
)
from fed_app.storage.run_directory import SCENARIO_FILE, RunDirectory


def describe_replay(path: Path, overrides: Settings) -> list[str]:
    """Return one line per round and one for the run. `overrides` may change `defense.*` keys."""
    run_directory = RunDirectory(path.expanduser().resolve())
    recorded_settings = to_settings(run_directory.scenario)
    scenario = to_scenario(recorded_settings | overrides)
    for key, value in to_settings(scenario).items():
        if value != recorded_settings[key] and not key.startswith("defense."):
            raise FedwardError(f"A replay cannot change {key}, only the defense.* settings.")
    source = run_directory.path / SCENARIO_FILE
    check_code_confirmed(get_code_settings(scenario), overrides, source)
    check_import_locations(scenario.import_paths, run_directory.path)
    rounds, lines = [], []
    with allow_component_imports(run_directory.path, has_import_paths=bool(scenario.import_paths)):
        for recorded, verdict in replay_rounds(run_directory, scenario):
            accepted = {record.client for record in verdict.clients if not record.excluded}
            rows = [
                {"role": reply.role, "excluded": reply.client not in accepted, "declared": STANDARD}
                for reply in recorded.replies
            ]
            rounds.append({"round": recorded.round, **compute_round_metrics(rows)})
            lines.append(
                "Round {round}: excluded {true_positives} of {attackers} attackers and "
                "{false_positives} of {honest} honest clients".format_map(rounds[-1])
            )
    metrics = compute_run_metrics(rounds)
    rates = {"recall": metrics["overall_recall"], "false positive rate": metrics["honest_excluded"]}
    text = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items() if rate is not None)
    return [*lines, f"{scenario.defense.name}: {text}"]
