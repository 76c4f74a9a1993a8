"""Builds fedward-strategies, and uses its wheel with only its declared dependencies."""

import ast
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = ROOT / "packages" / "fedward-strategies"


def build_artifact(project, target, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", output_directory]
    subprocess.run(command, cwd=project, check=True)
    (artifact,) = output_directory.iterdir()
    return artifact


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_project_table(project):
    return tomllib.loads((project / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def list_dependencies(distribution, extras=()):
    """Return the direct requirements of `distribution` with `extras` on this platform."""
    return [
        requirement
        for requirement in map(Requirement, distribution.requires or [])
        if not requirement.marker
        or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def link_dependencies(requirements, site_directory):
    """Symlink the installed `requirements` and their dependencies into `site_directory`."""
    pending, visited = list(requirements), set()
    while pending:
        requirement = pending.pop()
        key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
        if key in visited:
            continue
        visited.add(key)
        distribution = metadata.distribution(requirement.name)
        pending += list_dependencies(distribution, requirement.extras)
        for name in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
            if not (site_directory / name).exists():
                (site_directory / name).symlink_to(distribution.locate_file(name))


def find_undeclared_imports(paths, requirements):
    """Return the third-party packages that `paths` import and no requirement provides."""
    imported = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = {canonicalize_name(Requirement(text).name) for text in requirements}
    providers = metadata.packages_distributions()
    return {
        name
        for name in imported - sys.stdlib_module_names - {"fed_app"}
        if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    }


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    return build_artifact(PROJECT, "wheel", tmp_path_factory.mktemp("wheel"))


def test_wheel_contains_strategies_probe_type_marker_and_license(wheel_path):
    files = read_archive(wheel_path)
    sources = [*ROOT.glob("fed_app/strategies/**/*.py"), *ROOT.glob("fed_app/probing/*.py")]
    expected = {path.relative_to(ROOT).as_posix() for path in sources} | {
        *("fed_app/__init__.py", "fed_app/py.typed"),
        *("fed_app/server/__init__.py", "fed_app/server/probe.py"),
        "fed_app/strategies/detectors/layer_ad/decision_rule.json",
    }
    assert {name for name in files if ".dist-info/" not in name} == expected
    version = read_project_table(ROOT)["version"]
    license_path = f"fedward_strategies-{version}.dist-info/licenses/LICENSE"
    assert files[license_path] == (ROOT / "LICENSE").read_bytes()


def test_wheel_from_sdist_equals_wheel_from_checkout(wheel_path, tmp_path):
    with tarfile.open(build_artifact(PROJECT, "sdist", tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source")
    (project,) = (tmp_path / "source").iterdir()
    rebuilt_path = build_artifact(project, "wheel", tmp_path / "wheel")
    assert read_archive(rebuilt_path) == read_archive(wheel_path)


@pytest.mark.parametrize(("script", "extras"), [("strategies", []), ("torch_probe", ["torch"])])
def test_wheel_runs_with_only_declared_dependencies(wheel_path, tmp_path, script, extras):
    shutil.unpack_archive(wheel_path, tmp_path, "zip")
    (distribution,) = metadata.distributions(path=[str(tmp_path)])
    link_dependencies(list_dependencies(distribution, extras), tmp_path)
    script_path = shutil.copy(Path(__file__).with_name(f"check_{script}.py"), tmp_path)
    # -E and -S leave only the standard library and the script's directory on sys.path.
    subprocess.run([sys.executable, "-E", "-S", script_path], cwd=tmp_path, check=True)


def test_strategies_distribution_declares_every_import():
    requirements = read_project_table(PROJECT)["dependencies"]
    assert not find_undeclared_imports(ROOT.glob("fed_app/strategies/**/*.py"), requirements)


def test_app_distribution_declares_every_import():
    project = read_project_table(ROOT)
    extras = project["optional-dependencies"]
    optional = [text for extra in extras.keys() - {"dev"} for text in extras[extra]]
    requirements = project["dependencies"] + optional
    assert not find_undeclared_imports(ROOT.glob("fed_app/**/*.py"), requirements)


def test_app_wheel_contains_every_source_and_data_file(tmp_path):
    files = read_archive(build_artifact(ROOT, "wheel", tmp_path))
    expected = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("fed_app/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in files if ".dist-info/" not in name} == expected
