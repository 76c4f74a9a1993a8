"""The `data.*` settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from fed_app.config.components import (
    DATASETS,
    SHIFTS,
)
from fed_app.config.groups.fields import (
    ComponentGroup,
    Fraction,
    Positive,
    require_choice,
    split_list,
)


def _parse_categories(text: str) -> tuple[tuple[str, tuple[str, ...] | int], ...]:
    """Return each column of `data.categories`, with its categories or its bucket count."""
    entries = [entry.partition(":") for entry in split_list(text, ";")]
    return tuple(
        (name.strip(), int(values) if values.strip().isdecimal() else split_list(values, ","))
        for name, _, values in entries
    )


class Data(ComponentGroup):
    name: Annotated[str, require_choice(DATASETS, allow_import_path=True)] = "fashion-mnist"
    path: str = ""
    partition: Annotated[str, require_choice(["iid", "dirichlet"])] = "dirichlet"
    alpha: Positive = 0.9
    size_ratio: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    # Flower's run config has no list type, so lists are strings: "cat,dog", "3x32x32".
    classes: str = ""
    columns: str = ""
    shape: Annotated[str, Field(pattern=r"^(\d+(x\d+x\d+)?)?$")] = ""
    label_column: str = ""
    # Example: "sex: female, male; city: 16; doors". Each column name is followed by its categories,
    # by a hash bucket count, or by nothing to infer the categories.
    categories: str = ""
    site_column: str = ""
    # Regression trains on (label − `label_mean`) / `label_std`. If `label_std` is 0, the mean and
    # the standard deviation are computed from the training labels.
    label_mean: float = 0.0
    label_std: Annotated[float, Field(ge=0)] = 0.0
    scaling: Annotated[str, require_choice(["auto", "quantile", "squash", "none"])] = "auto"
    bit_depth: Literal[0, 8, 10, 12, 14, 16] = 0
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    shift: Annotated[str, require_choice(SHIFTS)] = "rotate"
    shift_share: Fraction = 0.0

    def get_reader_options(self, *, deployed: bool = False) -> dict[str, Any]:
        """The keyword arguments of `load_dataset`."""
        # Quantile scaling gives the highest accuracy, but quantiles differ between deployed nodes.
        default_scaling = "squash" if deployed else "quantile"
        return {
            "classes": split_list(self.classes, ","),
            "columns": split_list(self.columns, ","),
            "shape": tuple(map(int, split_list(self.shape, "x"))),
            "label_column": self.label_column,
            "categories": _parse_categories(self.categories),
            "site_column": self.site_column,
            "scaling": default_scaling if self.scaling == "auto" else self.scaling,
            "bit_depth": self.bit_depth,
            "test_share": self.test_share,
            "deployed": deployed,
            "options": self.options,
        }
