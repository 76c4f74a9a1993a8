"""Framework-independent evaluation of client models on the server's samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, Floats, Mask, compute_lower_median
from .buffers import assemble_model
from .layout import Layout
from .probe_samples import Inputs, TaskName, count_samples, select_samples, validate_samples
from .updates import Updates

# An update counts as boosted if its norm exceeds this multiple of the median update norm.
BOOSTED = 2.0

type Backward = Callable[[Array], Array]
"""Maps a gradient with respect to the logits to the gradient with respect to the inputs."""

type Network = Callable[[Any], Array | tuple[Array, Backward | None]]
"""Maps a batch of inputs to logits or predictions, optionally with a `Backward` function."""

type Predictor = Callable[[Inputs], tuple[Array, Backward | None]]
"""A `Network` whose outputs have one column for each class or regression target."""

type WeightGradientFn = Callable[[list[Array], Array, Array], Mapping[int, Array]]


class Grade(NamedTuple):
    """A classifier's metrics on the probe. `accuracy` uses mean-centered logits."""

    accuracy: float
    beliefs: Floats  # The mean predicted probability of each class.


class Signature(NamedTuple):
    """The output properties of a probe's `Network`."""

    output_count: int  # 2 for a classifier with one logit.
    is_differentiable: bool


@dataclass(frozen=True, eq=False)
class Probe:
    """Clean samples of a task, and a loader for models.

    Args:
        inputs: An array with one sample per row, or a dictionary of such arrays.
        labels: The class index or the regression targets of each sample.
        load: Maps a model's arrays to a `Network`. Only the latest `Network` is called.
        task: "classification" (cross-entropy) or "regression" (squared error).
        set_model_names: Receives the global model's array names before the first round.
        compute_layer_inputs: Maps a model's arrays and a batch to the inputs of its weight
            matrices: by array index, a matrix with one input vector per row.
        compute_weight_gradients: Maps a model's arrays, a batch and target class probabilities to
            the gradients of the mean cross-entropy, by array index. In regression: target
            predictions, and the mean squared error.
    """

    inputs: Inputs
    labels: Array
    load: Callable[[list[Array]], Network]
    _: KW_ONLY
    task: TaskName = "classification"
    set_model_names: Callable[[Sequence[str]], None] | None = None
    compute_layer_inputs: Callable[[list[Array], Inputs], Mapping[int, Array]] | None = None
    compute_weight_gradients: WeightGradientFn | None = None

    def __post_init__(self) -> None:
        validate_samples(self.inputs, self.labels, self.task)

    @property
    def supports_triggers(self) -> bool:
        """Whether trigger inversion is possible: `inputs` is one float array."""
        return isinstance(self.inputs, np.ndarray) and self.inputs.dtype.kind == "f"

    @property
    def label_width(self) -> int:
        """The number of classes or regression targets in `labels`."""
        return self.labels[0].size if self.task == "regression" else int(self.labels.max()) + 1

    def accepts_width(self, width: int) -> bool:
        """Return whether `width` output columns match `labels`, which may lack some classes."""
        return width == self.label_width if self.task == "regression" else width >= self.label_width

    def describe_output_mismatch(self, actual: str) -> str:
        """Return the error message for outputs with the `actual` shapes."""
        columns = "regression targets" if self.task == "regression" else "classes"
        return (
            f"labels has {self.label_width} {columns} (task={self.task!r}), but the model's "
            f"outputs for a batch have {actual}; expected one row for each sample and one column "
            f"for each of the {columns}"
        )

    def check_model(self, layout: Layout) -> None:
        """Raise `ValueError` unless the global model `layout` loads and matches the samples."""
        if self.set_model_names:
            self.set_model_names(layout.names)
        try:
            self.compute_signature(layout.arrays)
        except Exception as error:  # A user's loader can raise any exception type.
            raise ValueError(f"the probe cannot evaluate the global model: {error}") from error

    def compute_signature(self, arrays: list[Array]) -> Signature:
        """Return the `Signature` of the model `arrays`, from a forward pass on two samples."""
        outputs, backward = self.load_model(arrays)(select_samples(self.inputs, slice(2)))
        return Signature(outputs.shape[1], backward is not None)

    def load_model(self, arrays: list[Array]) -> Predictor:
        """Load `arrays`. The result replaces the previously loaded model."""
        network = self.load(arrays)

        def predict_batch(batch: Inputs) -> tuple[Array, Backward | None]:
            result = network(batch)
            outputs, backward = result if isinstance(result, tuple) else (result, None)
            outputs = np.asarray(outputs)
            columns = outputs[:, None] if outputs.ndim == 1 else outputs
            if self.task == "classification" and columns.shape[1:] == (1,):
                columns = np.hstack([-columns, columns]) / 2
                backward = backward and _adapt_single_logit(backward, outputs.shape)
            elif backward and outputs.ndim == 1:
                backward = _adapt_flat_outputs(backward)
            has_sample_rows = columns.ndim == 2 and len(columns) == count_samples(batch)
            if not (has_sample_rows and self.accepts_width(columns.shape[1])):
                raise ValueError(self.describe_output_mismatch(f"shape {outputs.shape}"))
            return columns, backward

        return predict_batch

    def load_client_model(
        self, updates: Updates, row: int, shortened_to: float | None = None
    ) -> Predictor:
        """Load the model of `row`, clipping a boosted update to `shortened_to` × median norm."""
        model, norms = list(updates.models[row]), updates.norms()
        if shortened_to and get_boosted_mask(updates)[row]:
            limit = shortened_to * compute_lower_median(norms)
            shrunk = updates.apply_weighted_sum(
                (np.arange(len(updates)) == row) * limit / norms[row]
            )
            for layer, values in zip(updates.layers, shrunk, strict=True):
                model[layer] = values
        return self.load_model([updates.layout.cast_array(*part) for part in enumerate(model)])

    def load_mean_model(self, updates: Updates) -> Predictor:
        """Load the weighted mean of `updates`."""
        shares = updates.weights / updates.weights.sum()
        return self.load_model(
            assemble_model(updates.apply_weighted_sum(shares), updates, shares)[0]
        )

    def compute_losses(self, network: Predictor) -> Floats:
        """Return each sample's cross-entropy or mean squared error."""
        outputs = network(self.inputs)[0]
        if self.task == "classification":
            return compute_sample_losses(outputs, self.labels)
        errors = outputs.astype(np.float64) - self.labels.reshape(outputs.shape)
        losses: Floats = np.square(errors).mean(axis=1)
        return losses

    def evaluate_network(self, network: Predictor) -> Grade:
        """Compute the metrics of the classifier `network` on the samples."""
        logits = network(self.inputs)[0]
        count, classes = logits.shape
        if not np.isfinite(logits).all():
            return Grade(0.0, np.full(classes, np.nan))
        predicted = (logits - logits.mean(axis=0)).argmax(axis=1)
        confusion = np.zeros((classes, classes))
        np.add.at(confusion, (self.labels, predicted), 1 / count)
        beliefs = np.exp(compute_log_softmax(logits)).mean(axis=0)
        return Grade(confusion.trace(), beliefs)


def get_boosted_mask(updates: Updates) -> Mask:
    """Return a mask of the updates whose norm exceeds `BOOSTED` × the median norm."""
    norms = updates.norms()
    return norms > BOOSTED * compute_lower_median(norms)


def compute_sample_losses(logits: Array, labels: Array) -> Floats:
    """Return each sample's cross-entropy."""
    losses: Floats = -compute_log_softmax(logits)[np.arange(len(labels)), labels]
    return losses


def compute_log_softmax(logits: Array) -> Floats:
    """Log-probabilities along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def _adapt_single_logit(backward: Backward, shape: tuple[int, ...]) -> Backward:
    """Compose `backward` with the gradient of z -> (−z/2, z/2), for a single logit z of `shape`."""
    return lambda gradient: backward(((gradient[:, 1] - gradient[:, 0]) / 2).reshape(shape))


def _adapt_flat_outputs(backward: Backward) -> Backward:
    return lambda gradient: backward(gradient[:, 0])
