"""Prevents code execution through an untrusted run directory's settings or modules."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from importlib import invalidate_caches
from importlib.machinery import all_suffixes
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory

from fed_app.config.registry import parse_options
from fed_app.config.scenario import Scenario
from fed_app.config.settings import Settings, to_scenario, to_settings
from fed_app.errors import FedwardError
from fed_app.storage.run_directory import RunDirectory


def get_code_settings(scenario: Scenario) -> dict[str, str]:
    """Return the settings that select code or model files, and their non-empty options, by key.

    An `hf:` name starts a download whose configuration selects classes of Transformers, and
    `model.checkpoint` copies the weights of any local file into the results.
    """
    model, code_settings = scenario.model, {}
    names = scenario.import_paths | ({"model.name": model.name} if model.hugging_face_name else {})
    for key, name in names.items():
        code_settings[key] = name
        group = key.partition(".")[0]
        if getattr(scenario, group).keyword_arguments:
            code_settings[f"{group}.options"] = getattr(scenario, group).options
    # The samples of this file are copied into the results.
    if scenario.attack.trigger == "edge-case" and "path" in scenario.attack.keyword_arguments:
        code_settings["attack.options"] = scenario.attack.options
    if model.checkpoint:
        code_settings["model.checkpoint"] = model.checkpoint
    return code_settings


def format_assignment(key: str, value: str, option: str = "--set") -> str:
    """Return the shell arguments with which `option` assigns exactly `value` to `key`."""
    # `parse_assignments` strips whitespace, and parses a value that starts with a quote as TOML.
    is_literal = value.isprintable() and value == value.strip().lstrip("'\"")
    text = value if is_literal else json.dumps(value, ensure_ascii=False)
    return shlex.join([option, f"{key}={text}"])


def check_code_confirmed(
    code_settings: Mapping[str, str],
    user_settings: Settings,
    source: Path,
    format_confirmation: Callable[[str, str], str] = format_assignment,
) -> None:
    """Raise unless `user_settings` repeats each of the `code_settings` read from `source`."""
    unconfirmed = {
        key: value
        for key, value in code_settings.items()
        if not _is_setting_confirmed(key, value, user_settings)
    }
    if unconfirmed:
        confirmation = " ".join(starmap(format_confirmation, unconfirmed.items()))
        raise FedwardError(
            f"{source} has {format_settings(unconfirmed)}, which sets code that would be imported "
            "and called, its arguments, or a file that would be read or downloaded. "
            f"If you trust it, confirm it with: {confirmation}"
        )


def format_settings(settings: Mapping[str, str]) -> str:
    """Return `settings` as comma-separated `key = value` pairs for an error message."""
    return ", ".join(f"{key} = {value!r}" for key, value in settings.items())


def _is_setting_confirmed(key: str, value: str, user_settings: Settings) -> bool:
    if not key.endswith(".options"):
        return user_settings.get(key) == value
    # Options are compared after parsing, since they can be TOML text or one key per option.
    user_options = {name: item for name, item in user_settings.items() if name.startswith(key)}
    return parse_options(to_settings(to_scenario(user_options))[key]) == parse_options(value)


def check_import_locations(import_paths: Mapping[str, str], directory: Path) -> None:
    """Raise if a module in `import_paths` would be found inside `directory`. Imports nothing."""
    for key, import_path in import_paths.items():
        if path := _find_module_inside(import_path.partition(":")[0], directory.resolve()):
            raise FedwardError(
                f"{key} = {import_path!r} would import {path}, and no code is imported from "
                f"inside {directory}. If you trust the module, move it out of that directory."
            )


def _find_module_inside(module_name: str, directory: Path) -> Path | None:
    relative_path = module_name.replace(".", "/")
    for entry in ["", *sys.path, *_get_pythonpath()]:
        for suffix in ["", *all_suffixes()]:
            path = Path(entry).resolve() / f"{relative_path}{suffix}"
            is_inside = path.is_relative_to(directory) or path.resolve().is_relative_to(directory)
            if is_inside and path.exists():
                return path
    return None


@contextmanager
def isolate_imports(directory: Path | None) -> Iterator[None]:
    """Remove `directory` from the import path of this process and of its child processes.

    The working directory is also removed if it contains a run's results.
    """
    directory, working_directory = directory and directory.resolve(), Path.cwd()
    is_in_run = RunDirectory(working_directory).has_results()

    def is_excluded(entry: str) -> bool:
        path = Path(entry).resolve()
        is_inside = directory is not None and path.is_relative_to(directory)
        return is_inside or (is_in_run and path == working_directory)

    with ExitStack() as stack:
        if any(map(is_excluded, sys.path)):
            stack.callback(setattr, sys, "path", sys.path)
            sys.path = [entry for entry in sys.path if not is_excluded(entry)]
        pythonpath = _get_pythonpath()
        allowed = [entry for entry in pythonpath if not is_excluded(entry)]
        if allowed != pythonpath:
            stack.callback(os.environ.update, PYTHONPATH=os.environ["PYTHONPATH"])
            os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, allowed))
        # The launcher, `python -m` and Ray each put the working directory on the import path.
        if is_excluded(""):
            stack.enter_context(chdir(stack.enter_context(TemporaryDirectory())))
        yield


@contextmanager
def allow_component_imports(directory: Path | None, *, has_import_paths: bool) -> Iterator[None]:
    """Apply `isolate_imports(directory)` and, if `has_import_paths`, search the working directory.

    Modules loaded from the working directory are unloaded on exit, so that a later call in the
    same process, such as a notebook, imports their current source.
    """
    with isolate_imports(directory), ExitStack() as stack:
        if has_import_paths:
            stack.callback(_unload_modules, Path.cwd(), set(sys.modules))
            stack.callback(setattr, sys, "path", sys.path)
            sys.path = [str(Path.cwd()), *sys.path]
            invalidate_caches()
        yield


def _unload_modules(directory: Path, previously_loaded: set[str]) -> None:
    """Unload the modules and packages in `directory` that are not in `previously_loaded`."""
    new_names = sys.modules.keys() - previously_loaded
    local_names = set()
    for name in new_names:
        attributes = getattr(sys.modules[name], "__dict__", {}) if "." not in name else {}
        paths = attributes.get("__path__") or [attributes.get("__file__") or ""]
        if any(Path(path).parent == directory for path in paths):
            local_names.add(name)
    for name in new_names:
        if name.partition(".")[0] in local_names:
            del sys.modules[name]


def _get_pythonpath() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return value.split(os.pathsep) if value else []
