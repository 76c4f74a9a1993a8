"""The edge-case backdoor (Wang et al., NeurIPS 2020): inputs from outside the task's data."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fed_app.attacks.bar_patterns import Trigger
from fed_app.attacks.triggers import TriggerContext
from fed_app.datasets.dataset import Split
from fed_app.datasets.images import resize_images
from fed_app.datasets.npz import ARCHIVE_ERRORS

# The default inputs of each attacker group.
DEFAULT_DIGITS = (7, 4, 2, 0)
MAX_DIGIT_PIXEL = 16


def build_edge_case_trigger(context: TriggerContext, *, path: str | None = None) -> Trigger:
    """Replace each input with an edge case from the `.npy` file `path`, or with a digit.

    Attackers train on one half of the edge cases, and the test uses the other half.
    """
    shape, group_count = tuple(context.samples.shape[1:]), context.scenario.attack.groups
    if path is None:
        samples = _load_digits(DEFAULT_DIGITS[context.group], shape)
    else:
        samples = _load_file(path, shape, Path(path).stat().st_mtime_ns)
        if len(samples) < 2 * group_count:
            raise ValueError(
                f"{path} has {len(samples)} samples, expected at least {2 * group_count}"
            )
        samples = samples[context.group :: group_count]
    # The split does not depend on the seed, so a deployment's attackers agree on it.
    order = np.random.default_rng(0).permutation(len(samples))
    candidates = np.array_split(order, 2)[context.member is None]

    def replace_inputs(inputs: Tensor, rng: np.random.Generator) -> Tensor:
        indices = np.resize(rng.permutation(candidates), len(inputs))
        selected = Split(samples[indices], indices).to_model_inputs()
        return torch.from_numpy(selected).to(inputs.device)

    return replace_inputs


@lru_cache(maxsize=len(DEFAULT_DIGITS))
def _load_digits(digit: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if len(shape) != 3:
        raise ValueError(f"samples of shape {shape} need the option path, a .npy file")
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[digits.target == digit, None] * (255 / MAX_DIGIT_PIXEL)
    return resize_images(images.round().astype(np.uint8), shape, "scikit-learn's digits")


@lru_cache(maxsize=1)
def _load_file(path: str, shape: tuple[int, ...], modification_time: int) -> NDArray[Any]:
    """Return the samples of `path` in `shape`. `modification_time` is part of the cache key."""
    try:
        samples = np.lib.format.open_memmap(path, mode="r")
    except ARCHIVE_ERRORS as error:
        raise ValueError(f"{path} is not a .npy file of numbers ({error})") from error
    description = f"{path} holds {samples.dtype} of shape {samples.shape}"
    if len(shape) != 3:
        is_numeric = samples.dtype.kind in "buif" and samples.shape[1:] == shape
        if not (is_numeric and ((samples >= 0) & (samples <= 1)).all()):
            raise ValueError(f"{description}, expected rows of shape {shape} in [0, 1]")
        return np.array(samples, np.float32)
    images = samples[..., None] if samples.ndim == 3 else samples
    if images.dtype != np.uint8 or images.ndim != 4 or 0 in images.shape:
        raise ValueError(f"{description}, expected uint8 of shape (N, H, W) or (N, H, W, C)")
    return resize_images(images.transpose(0, 3, 1, 2), shape, path)
