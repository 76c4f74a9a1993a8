"""The interface of a learning task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fed_app.datasets.dataset import Split
from fed_app.errors import FedwardError
from fed_app.models.building import get_arrays, get_state, set_arrays
from fed_app.models.freezing import compute_frozen_digest

EVALUATION_BATCH_SIZE = 256
# The threads among which `compute_outputs` divides whole batches, so its bits do not depend on it.
EVALUATION_THREAD_COUNT = ContextVar("EVALUATION_THREAD_COUNT", default=1)
THREAD_SAFE_MODEL_MODULES = {
    f"fed_app.models.{name}" for name in ("lenet", "mlp", "nin", "resnet", "resnet18")
}
# The fit config key of the server's frozen-parameter digest. A deployed node raises an error if its
# own digest differs.
FROZEN_DIGEST_KEY = "frozen-digest"


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A model's results on labeled samples.

    Attributes:
        loss: The mean of the task's loss.
        metrics: Scalars for `rounds.csv`, by column name.
        details: JSON values for `summary.json`, by key.
    """

    loss: float
    metrics: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task(ABC):
    """Defines the loss, the metrics and the exchanged arrays of a model of `output_count` outputs.

    The whole `state_dict` is exchanged, or with `exchanges_trainable_only`, the trainable
    parameters and the buffers that training can change.
    """

    output_count: int
    exchanges_trainable_only: bool = False

    # The metrics that are means over samples, so that the server can average them over nodes.
    mean_metric_names: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute_loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean training loss of a batch."""

    @abstractmethod
    def evaluate_model(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Evaluation:
        """Return the loss and the metrics of `model` on any number of samples."""

    def to_tensors(self, split: Split) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels of `split`, in the dtypes that the model takes."""
        return torch.from_numpy(split.to_model_inputs()), torch.from_numpy(split.labels)

    def get_array_names(self, model: nn.Module) -> list[str]:
        """Return the `state_dict` keys of the exchanged arrays."""
        return list(get_state(model, trainable_only=self.exchanges_trainable_only))

    def get_arrays(self, model: nn.Module) -> list[NDArray[Any]]:
        """Return copies of the exchanged arrays, in the order of `get_array_names`."""
        return get_arrays(model, trainable_only=self.exchanges_trainable_only)

    def set_arrays(self, model: nn.Module, arrays: Sequence[NDArray[Any]]) -> None:
        """Copy the exchanged `arrays` into `model`."""
        set_arrays(model, arrays, trainable_only=self.exchanges_trainable_only)

    def compute_frozen_digest(self, model: nn.Module) -> str:
        """Return a digest of the state that is not exchanged, or "" if all of it is exchanged."""
        if not self.exchanges_trainable_only:
            return ""
        return compute_frozen_digest(model, set(self.get_array_names(model)))

    def check_frozen_digest(self, model: nn.Module, expected_digest: str) -> None:
        """Raise if the frozen-parameter digest of `model` differs from `expected_digest`."""
        if self.compute_frozen_digest(model) != expected_digest:
            raise FedwardError(
                "The model's frozen parameters differ from the run's. model.name and "
                "model.checkpoint must give the weights that the run started from. A node takes "
                "model.checkpoint from its own --node-config only."
            )


def compute_outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    """Return the outputs for `inputs`, on the CPU. Leaves `model` in evaluation mode."""
    device = next(model.eval().parameters()).device
    batches = inputs.split(EVALUATION_BATCH_SIZE)

    @torch.no_grad()
    def compute_batch_outputs(batch: Tensor) -> Tensor:
        outputs: Tensor = model(batch.to(device)).cpu()
        return outputs

    thread_count = min(EVALUATION_THREAD_COUNT.get(), len(batches))
    # A user's model may not be thread-safe, or may draw random numbers in evaluation mode.
    is_built_in = type(model).__module__ in THREAD_SAFE_MODEL_MODULES
    if thread_count < 2 or device.type != "cpu" or not is_built_in:
        return torch.cat(list(map(compute_batch_outputs, batches)))
    with ThreadPoolExecutor(thread_count) as executor:
        return torch.cat(list(executor.map(compute_batch_outputs, batches)))
