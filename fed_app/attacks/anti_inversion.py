"""An adaptive backdoor that gives trigger inversion no gradient and no partial reward."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.attacks.imitation import HonestReference, ImitationAttack, Penalty
from fed_app.errors import FedwardError
from fed_app.strategies.detectors.layer_ad.config import CONFIG

# The largest fraction of the trigger's values that a cover sample has.
MAX_PARTIAL_SHARE = 0.5


def build_cover_samples(inputs: Tensor, triggered: Tensor, rng: np.random.Generator) -> Tensor:
    """Return inputs like those of LayerAD's search, on which the backdoor must stay inactive.

    Each sample gets a random part of the trigger. A third of them then get the noise by which the
    search selects its target class, and a third the uniform blend from which it starts.
    """

    def sample_uniform(*shape: int) -> Tensor:
        return torch.from_numpy(rng.random(shape, np.float32)).to(inputs.device)

    shares = MAX_PARTIAL_SHARE * sample_uniform(len(inputs), *[1] * (inputs.ndim - 1))
    samples = torch.where(sample_uniform(*inputs.shape) < shares, triggered, inputs)
    noisy, blended = samples[1::3], samples[2::3]
    is_noise = sample_uniform(*noisy.shape) < CONFIG.noise_share
    noisy.copy_(torch.where(is_noise, (noisy < 0.5).to(noisy.dtype), noisy))
    blended.add_(CONFIG.noise_share * (1 - blended))
    return samples


@dataclass(frozen=True, kw_only=True)
class AntiInversionAttack(ImitationAttack):
    """Distills the honest model on cover samples too, so the backdoor needs the whole trigger."""

    cover_weight: float = 3.0

    def build_penalty(self, reference: HonestReference) -> Penalty:
        if not reference.job.inputs.is_floating_point():
            raise FedwardError("attack.name = 'anti-inversion' needs float inputs, not token ids.")

        def compute_penalty(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
            triggered = reference.trigger(inputs, reference.rng)
            samples = build_cover_samples(inputs, triggered, reference.rng)
            distance = functional.huber_loss(model(samples), reference.model(samples))
            return self.cover_weight * distance

        return compute_penalty
