"""The honest reference model of the attacks that imitate one."""

from torch import Tensor, nn

from fed_app.models.freezing import get_trainable_state
from fed_app.training.job import TrainFunction, TrainingJob

State = dict[str, Tensor]


def copy_state(model: nn.Module) -> State:
    """Return a copy of the `state_dict` entries that training can change."""
    return {name: tensor.clone() for name, tensor in get_trainable_state(model).items()}


def load_state(model: nn.Module, state: State) -> None:
    """Copy `state`, which may hold any subset of the `state_dict` keys, into `model`."""
    model.load_state_dict(state, strict=False)


def train_reference(model: nn.Module, honest_job: TrainingJob, train: TrainFunction) -> State:
    """Return the state of `model` after `honest_job`, and restore its current state."""
    initial_state = copy_state(model)
    train(honest_job)
    honest_state = copy_state(model)
    load_state(model, initial_state)
    return honest_state
