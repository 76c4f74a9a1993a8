"""Builds the model that a scenario describes."""

from pathlib import Path

from torch import nn

from fed_app.config.devices import prefers_cpu
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_seed
from fed_app.errors import FedwardError
from fed_app.models.building import build_model, build_trial_batch, is_small_model, select_device
from fed_app.models.checkpoint_loading import load_checkpoint
from fed_app.models.freezing import freeze_backbone, freeze_statistics


def build_scenario_model(
    scenario: Scenario,
    input_shape: tuple[int, ...],
    output_count: int,
    *,
    needs_initial_weights: bool = True,
) -> nn.Module:
    """Return the scenario's model with its initial weights, on the scenario's device.

    A caller that overwrites the exchanged arrays passes `needs_initial_weights=False`. Then
    `model.checkpoint` is read only if it supplies frozen parameters.
    """
    settings, seed = scenario.model, derive_seed(scenario.seed, "model")
    options, head_only = settings.keyword_arguments, settings.trainable == "head"
    is_pretrained = bool(settings.hugging_face_name)
    if is_pretrained:
        options |= {"lora_rank": settings.lora_rank, "head_only": head_only}
    elif settings.lora_rank:
        raise FedwardError(f"model.lora-rank needs an 'hf:' model, not {settings.name!r}.")
    model = build_model(settings.name, input_shape, output_count, seed, options)
    trial_batch = build_trial_batch(settings.name, input_shape)
    if head_only and not is_pretrained:
        freeze_backbone(model, trial_batch)
    if settings.has_frozen_parameters:
        freeze_statistics(model)
    if settings.checkpoint and (needs_initial_weights or settings.has_frozen_parameters):
        path = Path(settings.checkpoint).expanduser()
        load_checkpoint(model, path, trial_batch, is_pretrained=is_pretrained)
    if scenario.device == "auto" and (prefers_cpu(scenario) or is_small_model(model)):
        return model
    return model.to(select_device(scenario.device))
