"""Converts between scenarios and the flat `group.key` settings of files, `--set` and Flower."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fed_app.config.groups.fields import find_closest_match
from fed_app.config.registry import HF_PREFIX, parse_options
from fed_app.config.scenario import Scenario
from fed_app.errors import FedwardError

Settings = dict[str, Any]

# Maps each key whose value can be a path to the prefix that precedes the path.
PATH_PREFIXES = {"data.path": "", "model.checkpoint": "", "model.name": HF_PREFIX}


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> Settings:
    """Flatten nested TOML tables into dotted keys."""
    flat: Settings = {}
    for key, value in tables.items():
        flat |= (
            flatten_tables(value, f"{prefix}{key}.")
            if type(value) is dict
            else {prefix + key: value}
        )
    return flat


def to_settings(scenario: Scenario) -> Settings:
    """Return all settings of `scenario` under flat keys."""
    return flatten_tables(scenario.model_dump(by_alias=True))


DEFAULTS = to_settings(Scenario())


def to_scenario(settings: Mapping[str, Any]) -> Scenario:
    """Validate `settings` and return the scenario. The error message lists every invalid key."""
    settings = _merge_option_keys(settings)
    problems = [_describe_unknown_key(key) for key in settings if key not in DEFAULTS]
    tables: Settings = {}
    for key in settings.keys() & DEFAULTS.keys():
        group, _, name = key.rpartition(".")
        (tables.setdefault(group, {}) if group else tables)[name] = settings[key]
    try:
        scenario = Scenario.model_validate(tables)
    except ValidationError as error:
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            cause += ", in quotes" * (problem["type"] == "string_type")
            problems.append(f"{key} = {settings[key]!r}: {cause}." if key in settings else cause)
    if problems:
        raise FedwardError("\n".join(problems))
    return scenario


def _merge_option_keys(settings: Mapping[str, Any]) -> Settings:
    """Merge keys such as `defense.options.count` into the TOML string of `defense.options`."""
    merged = {key: value for key, value in settings.items() if ".options." not in key}
    for key in sorted(settings.keys() - merged.keys()):
        group, _, name = key.partition(".options.")
        try:
            options = parse_options(merged.get(f"{group}.options", ""))
        except TypeError, ValueError:
            continue  # `to_scenario` reports the invalid options string.
        merged[f"{group}.options"] = tomli_w.dumps(options | {name: settings[key]}).strip()
    return merged


def _describe_unknown_key(key: str) -> str:
    # The most common mistake is a valid name in the wrong group, such as `train.rounds`.
    name = key.rpartition(".")[2].lower().replace("_", "-")
    related = [known for known in DEFAULTS if known.rpartition(".")[2] == name]
    if f"{key}.name" in DEFAULTS:
        related = [f"{key}.name"]
    return f"Unknown key {key!r}. Did you mean {find_closest_match(key, related or DEFAULTS)!r}?"


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Parse `KEY=VALUE` arguments. Quotes around string values are optional."""
    settings: Settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise FedwardError(f"--set takes KEY=VALUE, such as rounds=5, not {assignment!r}.")
        try:
            settings[key] = _parse_value(text, type(DEFAULTS.get(key)))
        except ValueError:
            settings[key] = text  # `to_scenario` reports the key and the expected type.
    return resolve_data_path(settings, Path.cwd())


def _parse_value(text: str, value_type: type) -> Any:
    if value_type in (int, float):
        return value_type(text)
    if value_type is str and not text.startswith(("'", '"')):
        return text
    return tomllib.loads(f"value = {text.lower() if value_type is bool else text}")["value"]


def read_toml(path: Path) -> dict[str, Any]:
    """Read a scenario or sweep file."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FedwardError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
    if not tables:
        raise FedwardError(f"{path} holds no settings.")
    return tables


def resolve_data_path(settings: Settings, base: Path) -> Settings:
    """Resolve the paths in `settings` against `base`, since Flower's working directory differs."""
    resolved = dict(settings)
    for key, prefix in PATH_PREFIXES.items():
        value = settings.get(key)
        if type(value) is str and value.startswith(prefix) and value != prefix:
            path = base / Path(value.removeprefix(prefix)).expanduser()
            # A nonexistent `path` may be the name of a Hugging Face Hub dataset or model.
            if path.exists():
                resolved[key] = f"{prefix}{path.resolve()}"
    return resolved
