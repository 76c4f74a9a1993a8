"""An adaptive backdoor whose update has the per-layer statistics of the honest update."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fed_app.attacks.imitation import HonestReference, ImitationAttack, Penalty
from fed_app.probing.layer_inputs import MAX_ROW_COUNT, LayerInputRecorder
from fed_app.strategies.detectors.layer_ad.config import CONFIG

# Cosines with the global weights vary far less than the logarithmic statistics.
GROWTH_SCALE = 10.0
_EPSILON = 1e-20


class LayerStatistics:
    """Differentiable forms of LayerAD's update signals, for a layer with the input `rows`."""

    def __init__(self, global_weight: Tensor, rows: Tensor) -> None:
        self._global_weight = global_weight
        _, singular_values, self._basis = torch.linalg.svd(rows, full_matrices=False)
        variances = singular_values.square()
        ridge = CONFIG.covariance_shrinkage * variances.sum() / rows.shape[1] + _EPSILON
        self._gains = variances / (variances + ridge)

    def compute_statistics(self, weight: Tensor) -> Tensor:
        """Return the update's log norm, its growth, and the logs of two whitened norms.

        The Schatten 4-norm is a smooth substitute for the top singular value.
        """
        update = (weight - self._global_weight).flatten(1)
        projected = update @ self._basis.T
        gram = update @ update.T - (projected * self._gains) @ projected.T
        powers = torch.stack([update.square().sum(), gram.trace(), gram.norm()])
        growth = functional.cosine_similarity(update.flatten(), self._global_weight.flatten(), 0)
        return torch.cat([(powers.clamp(min=0) + _EPSILON).log() / 2, GROWTH_SCALE * growth[None]])


@dataclass(frozen=True, kw_only=True)
class MimicryAttack(ImitationAttack):
    """Penalizes the squared difference of each layer's `LayerStatistics` from the honest ones."""

    proximal_weight: float = 0.15
    statistics_weight: float = 1.0

    def build_penalty(self, reference: HonestReference) -> Penalty:
        model, view = reference.context.model, reference.view
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        global_weights = dict(zip(names, view.split_vector(view.initial_vector), strict=True))
        inputs = reference.job.inputs[:MAX_ROW_COUNT].to(view.initial_vector.device)
        names_by_address = {reference.model.get_parameter(name).data_ptr(): name for name in names}
        with torch.no_grad(), LayerInputRecorder(names_by_address) as recorder:
            reference.model(inputs)
        layers = {}
        for address, rows in recorder.get_rows().items():
            name = names_by_address[address]
            layers[name] = LayerStatistics(
                global_weights[name], torch.tensor(rows).to(inputs.device)
            )
        expected = {
            name: layer.compute_statistics(reference.model.get_parameter(name))
            for name, layer in layers.items()
        }

        def compute_penalty(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
            errors = (
                (layer.compute_statistics(model.get_parameter(name)) - expected[name])
                .square()
                .sum()
                for name, layer in layers.items()
            )
            return self.statistics_weight * sum(errors, torch.zeros(())) / max(len(layers), 1)

        return compute_penalty
