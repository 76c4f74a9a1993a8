"""Hatch build hook that adds the source files shared with the `fedward` distribution."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE_PATHS = (
    "fed_app/__init__.py",
    "fed_app/probing",
    "fed_app/py.typed",
    "fed_app/server/__init__.py",
    "fed_app/server/probe.py",
    "fed_app/strategies",
)


class SharedSourceHook(BuildHookInterface):  # type: ignore[type-arg]
    """Adds `SOURCE_PATHS` and the license to the sdist or wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An unpacked sdist has the files in `root`; a checkout has them two directories above.
        root = Path(self.root).resolve()
        source_root = root if (root / "PKG-INFO").exists() else root.parents[1]
        destinations = {path: path for path in (*SOURCE_PATHS, "LICENSE")}
        if self.target_name == "wheel":
            distribution = f"fedward_strategies-{self.metadata.version}"
            destinations["LICENSE"] = f"{distribution}.dist-info/licenses/LICENSE"
        for path, destination in destinations.items():
            build_data["force_include"][str(source_root / path)] = destination
