"""Triggers that need a two-dimensional image: a square, SIG, WaNet and FTrojan."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fed_app.attacks.bar_patterns import Trigger
from fed_app.attacks.options import check_integer, check_number
from fed_app.attacks.poisoning import CoveredTrigger
from fed_app.attacks.triggers import TriggerContext

# The change of R, G and B when both Cr and Cb increase by 1 (ITU-R BT.601, full range).
CHROMA_TO_RGB = (1.402, -0.714136 - 0.344136, 1.772)
FTROJAN_IMAGE_SIZE = 32


def build_square_trigger(context: TriggerContext, *, side: int = 5, margin: int = 2) -> Trigger:
    """A white square of `side` pixels, `margin` pixels from the bottom and the right edge."""
    check_integer("side", side)
    check_integer("margin", margin, minimum=0)
    _, height, width = _get_image_shape(context)
    if side + margin > min(height, width):
        raise ValueError(f"side + margin = {side + margin} exceeds the {height}×{width} images")
    mask = torch.zeros(1, 1, height, width, dtype=torch.bool)
    mask[..., margin : margin + side, margin : margin + side] = True
    mask = context.mirror_inputs(mask.flip(-2, -1))
    return lambda inputs, rng: inputs.masked_fill(mask.to(inputs.device), 1.0)


def build_sig_trigger(
    context: TriggerContext, *, amplitude: float = 40, frequency: float = 6
) -> Trigger:
    """Add `amplitude` / 255 × sin(2π × `frequency` × column / width) (Barni et al., ICIP 2019)."""
    check_number("amplitude", amplitude, 255)
    check_number("frequency", frequency)
    width = _get_image_shape(context)[2]
    phases = 2 * math.pi * (frequency + context.group) * torch.arange(width) / width
    return partial(_add_pattern, amplitude / 255 * phases.sin())


def build_ftrojan_trigger(context: TriggerContext, *, magnitude: float = 30) -> Trigger:
    """Add `magnitude` / 255 to two DCT coefficients of both chroma channels (Wang et al., 2022).

    The DCT and the color conversion are linear, so the trigger is a constant additive pattern.
    Images without chroma get the pattern in each channel.
    """
    check_number("magnitude", magnitude)
    channels, height, width = _get_image_shape(context)

    def compute_basis(length: int, divisor: int) -> Tensor:
        index = max(length // divisor - 1 - context.group, 0)
        return (math.pi * index * (torch.arange(length) + 0.5) / length).cos()

    bases = [compute_basis(height, d).outer(compute_basis(width, d)) for d in (2, 1)]
    # The orthonormal DCT's factor for 32×32 images keeps the pixel amplitude at any image size.
    pattern = magnitude / 255 * 2 / FTROJAN_IMAGE_SIZE * (bases[0] + bases[1])
    if channels == len(CHROMA_TO_RGB):
        pattern = torch.tensor(CHROMA_TO_RGB).view(-1, 1, 1) * pattern
    return partial(_add_pattern, pattern)


def build_wanet_trigger(
    context: TriggerContext, *, strength: float = 0.5, grid_size: int = 4, cover_ratio: float = 2
) -> Trigger:
    """Resample on identity + `strength` × a smooth field / height (Nguyen and Tran, ICLR 2021).

    The cover samples of the noise mode get the warp plus a uniform offset for each pixel.
    """
    check_number("strength", strength)
    check_integer("grid_size", grid_size, minimum=2)
    check_number("cover_ratio", cover_ratio)
    _, height, width = _get_image_shape(context)
    if grid_size > max(height, width):
        raise ValueError(f"grid_size = {grid_size} exceeds the {height}×{width} images")
    rng = np.random.default_rng([context.seed, context.group])
    controls = _sample_uniform(rng, (1, 2, grid_size, grid_size))
    field = functional.interpolate(
        controls / controls.abs().mean(), (height, width), mode="bicubic", align_corners=True
    )
    axes = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)
    identity = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)
    grid = (identity + strength * field.permute(0, 2, 3, 1) / height).clamp(-1, 1)

    def apply_warp(inputs: Tensor, rng: np.random.Generator) -> Tensor:
        return _resample_images(inputs, grid.expand(len(inputs), -1, -1, -1))

    def apply_noisy_warp(inputs: Tensor, rng: np.random.Generator) -> Tensor:
        offsets = _sample_uniform(rng, (len(inputs), height, width, 2)) / height
        return _resample_images(inputs, (grid + offsets).clamp(-1, 1))

    return CoveredTrigger(apply_warp, apply_noisy_warp, cover_ratio)


def _get_image_shape(context: TriggerContext) -> torch.Size:
    shape = context.samples.shape[1:]
    if len(shape) != 3:
        raise ValueError(f"it needs images, but the samples have shape {tuple(shape)}")
    return shape


def _add_pattern(pattern: Tensor, inputs: Tensor, rng: np.random.Generator) -> Tensor:
    return (inputs + pattern.to(inputs.device)).clamp_(0, 1)


def _sample_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(rng.random(shape, dtype=np.float32) * 2 - 1)


def _resample_images(images: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(images, grid.to(images.device), align_corners=True)
