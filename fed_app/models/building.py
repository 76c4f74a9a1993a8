"""Builds a model by name, and converts its weights to and from NumPy arrays."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fed_app.config.components import MODELS
from fed_app.config.components.models import TEXT_CLASSIFIER
from fed_app.config.registry import HF_PREFIX, is_import_path
from fed_app.errors import FedwardError
from fed_app.models.adaptation import LogitsError, adapt_model
from fed_app.models.batch_norm import allow_single_samples
from fed_app.models.freezing import get_trainable_state

# The convolution weight count from which bfloat16 and a GPU repay their overheads.
MIN_CONVOLUTION_WEIGHTS = 10_000
MAX_SMALL_PARAMETERS = 1_000_000


def build_model(
    name: str,
    input_shape: tuple[int, ...],
    num_classes: int,
    seed: int,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Call `factory(input_shape, num_classes, **options)`, with weights initialized from `seed`.

    `name` is a key of `MODELS`, `hf:REPOSITORY`, or an import path, `package.module:factory`.
    `num_classes` is 1 for regression.
    """
    options = dict(options or {})
    if name.startswith(HF_PREFIX):
        factory, options["repository"] = TEXT_CLASSIFIER.load(), name.removeprefix(HF_PREFIX)
    else:
        factory = MODELS[name].load()
    outputs = "with 1 output" if num_classes == 1 else f"in {num_classes} classes"
    mismatch = f"Model {name!r} does not fit inputs of shape {input_shape} {outputs}"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = factory(input_shape, num_classes, **options)
        except FedwardError:
            raise
        except Exception as error:
            arguments = ", ".join(["input_shape", "num_classes", *options])
            raise FedwardError(
                f"{mismatch}: calling it with ({arguments}) raised {error!r}"
            ) from error
        if not isinstance(model, nn.Module):
            raise FedwardError(f"Model {name!r} returned {type(model).__name__}, not an nn.Module")
        allow_single_samples(model)
        try:
            if is_import_path(name):
                adapt_model(model, input_shape, num_classes)
            elif name in MODELS:  # The `hf:` factory validates its model with its own trial batch.
                with torch.no_grad():
                    model.eval()(build_trial_batch(name, input_shape))
        except LogitsError as error:
            raise FedwardError(f"{mismatch}: {error}") from error
        except Exception as error:
            raise FedwardError(f"{mismatch}: a trial batch raised {error!r}") from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FedwardError(f"Model {name!r} has nothing to train: no parameter takes a gradient")
    return model.train()


def build_trial_batch(name: str, input_shape: tuple[int, ...]) -> Tensor:
    """Return two inputs for the model `name`: token ids for an `hf:` model, else floats."""
    dtype = torch.int64 if name.startswith(HF_PREFIX) else torch.float32
    return torch.zeros(2, *input_shape, dtype=dtype)


def get_state(model: nn.Module, *, trainable_only: bool = False) -> dict[str, Tensor]:
    """Return `model`'s `state_dict`; with `trainable_only`, omit the frozen entries."""
    return get_trainable_state(model) if trainable_only else model.state_dict()


def get_arrays(model: nn.Module, *, trainable_only: bool = False) -> list[NDArray[Any]]:
    """Return copies of the weights and buffers, in `state_dict` order."""
    state = get_state(model, trainable_only=trainable_only)
    return [np.array(tensor.cpu().numpy(), order="C") for tensor in state.values()]


def set_arrays(
    model: nn.Module, arrays: Sequence[NDArray[Any]], *, trainable_only: bool = False
) -> None:
    """Load `arrays`, in the order of `get_arrays`, into `model`."""
    state = get_state(model, trainable_only=trainable_only)
    expected = [tuple(tensor.shape) for tensor in state.values()]
    shapes = [array.shape for array in arrays]
    if shapes != expected:
        raise FedwardError(f"The weights have shapes {shapes}, but the model needs {expected}")
    # `from_numpy` avoids a copy, and requires a writable array without negative strides.
    tensors = [torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays]
    if trainable_only or all(map(_has_default_loading, model.modules())):
        for destination, tensor in zip(state.values(), tensors, strict=True):
            destination.copy_(tensor)
    else:
        # A custom loader may keep the tensors, so it gets copies.
        model.load_state_dict(dict(zip(state, map(torch.clone, tensors), strict=True)))


def _has_default_loading(module: nn.Module) -> bool:
    """Return whether `load_state_dict` would only copy into the tensors of `state_dict`."""
    hooks = (
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    module_class: type = type(module)
    return not any(hooks) and _has_default_state_methods(module_class)


@cache
def _has_default_state_methods(module_class: type) -> bool:
    names = "state_dict", "load_state_dict", "_load_from_state_dict", "set_extra_state"
    return all(getattr(module_class, name) is getattr(nn.Module, name) for name in names)


def has_wide_convolution(model: nn.Module) -> bool:
    """Return whether `model` has a convolution of at least `MIN_CONVOLUTION_WEIGHTS` weights."""
    return any(
        isinstance(layer, nn.Conv2d) and layer.weight.numel() >= MIN_CONVOLUTION_WEIGHTS
        for layer in model.modules()
    )


def is_small_model(model: nn.Module) -> bool:
    """Return whether kernel launches, and not arithmetic, would limit `model` on a GPU."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return parameter_count <= MAX_SMALL_PARAMETERS and not has_wide_convolution(model)


def select_device(name: str) -> torch.device:
    """Resolve the `device` setting: `auto` is CUDA if it is available, else the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise FedwardError("device is 'cuda', but PyTorch finds no CUDA device. Use 'auto'.")
    return torch.device("cpu")
