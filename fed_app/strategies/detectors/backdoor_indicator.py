"""BackdoorIndicator (Li and Dai, USENIX Security 2024)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Floats, State
from ..layout import Layout, Role, has_bounded_norm
from ..noise_inputs import sample_noise
from ..probe import Probe
from ..probe_samples import Inputs, count_samples, select_samples, validate_samples
from ..seed import decode_seed, encode_seed, resolve_seed
from ..updates import Updates
from ..verdict import format_reason
from .detector import Detection, Detector

_BATCH_SIZE = 250
_STATISTICS = (Role.RUNNING_MEAN, Role.RUNNING_VARIANCE)
_NO_INDICATOR_NOTE = "the round's global model has no indicator task, so none was excluded"
_NOT_LEARNED_NOTE = (
    "the global model did not learn the indicator task and every reply reaches "
    "accuracy_threshold, so none was excluded"
)


@dataclass(frozen=True, eq=False)
class IndicatorTask:
    """A request to minimize loss(`inputs`, `labels`) + `distance_weight` × ‖w − initial w‖."""

    inputs: Inputs
    labels: Array  # Class indices, or float regression targets of shape (samples, outputs).
    epochs: int
    learning_rate: float
    distance_weight: float
    seed: int


type IndicatorTrainer = Callable[[list[Array], IndicatorTask], list[Array]]
"""Maps the global arrays to the arrays after training on the task, with BatchNorm statistics."""


class BackdoorIndicatorDetector(Detector):
    """Trains an indicator task into the global model, and excludes the clients that preserve it.

    The task is out-of-distribution inputs with fixed random labels. Clients receive its weights
    with the previous BatchNorm statistics, and each reply is evaluated with the task's statistics.
    The score is the highest accuracy of any class. Assumes that honest training erases the task and
    that a backdoor preserves it for the target class, but no honest majority.
    """

    needs_distinct_updates = False

    def __init__(
        self,
        *,
        probe: Probe,
        train_fn: IndicatorTrainer,
        inputs: Inputs | None = None,
        sample_count: int = 800,
        accuracy_threshold: float = 0.95,
        epochs: int = 200,
        learning_rate: float = 0.005,
        distance_weight: float = 0.05,
        start_round: int = 1,
        seed: int | None = None,
    ) -> None:
        if not (isinstance(probe, Probe) and callable(train_fn)):
            raise TypeError("BackdoorIndicator needs a Probe as probe and a function as train_fn")
        for name, value, minimum in [
            ("sample_count", sample_count, 2),
            ("epochs", epochs, 1),
            ("start_round", start_round, 1),
        ]:
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if not 0 < accuracy_threshold <= 1:
            raise ValueError(
                f"accuracy_threshold must be above 0 and at most 1, not {accuracy_threshold}"
            )
        if not (0 < learning_rate < np.inf and 0 <= distance_weight < np.inf):
            raise ValueError(
                "learning_rate must be positive and distance_weight at least 0, both finite, "
                f"not {learning_rate} and {distance_weight}"
            )
        if inputs is not None:
            validate_samples(inputs, np.zeros(count_samples(inputs), int), "classification")
        # Not `probe`, since `confirm_bounds` would read its samples as clean data.
        self._evaluator = probe
        self.train_fn = train_fn
        self.inputs = inputs
        self.sample_count = sample_count
        self.accuracy_threshold = accuracy_threshold
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.distance_weight = distance_weight
        self.start_round = start_round
        self.seed = resolve_seed(seed)
        # The current round's task, and its BatchNorm statistics by array index.
        self._task: IndicatorTask | None = None
        self._statistics: dict[int, Array] = {}

    def state_dict(self) -> State:
        return {"seed": encode_seed(self.seed)}

    def load_state_dict(self, state: State) -> None:
        self.seed = decode_seed(state["seed"])

    def check_model(self, layout: Layout) -> None:
        self._evaluator.check_model(layout)

    def prepare_model(self, layout: Layout, server_round: int) -> list[Array] | None:
        self._task = None
        if server_round < self.start_round:
            return None
        task = self._build_task(layout, server_round)
        trained = self.train_fn([array.copy() for array in layout.arrays], task)
        shapes, expected = ([np.shape(a) for a in model] for model in (trained, layout.arrays))
        if shapes != expected:
            raise ValueError(f"train_fn returned the shapes {shapes}, expected {expected}")
        # A client's update can make the training diverge, which must not abort the run.
        if not all(has_bounded_norm(trained[index]) for index in layout.trained):
            return None
        self._task = task
        self._statistics = {i: trained[i] for i, r in enumerate(layout.roles) if r in _STATISTICS}
        model = list(layout.arrays)
        for index in layout.trained:
            model[index] = layout.cast_array(index, trained[index])
        return model

    def _build_task(self, layout: Layout, server_round: int) -> IndicatorTask:
        """Derive the inputs and the balanced labels from `seed`, the same in every round."""
        probe, random = self._evaluator, np.random.default_rng(self.seed)
        if self.inputs is None:
            inputs = sample_noise(probe.inputs, self.sample_count, random)
        else:
            indices = random.permutation(count_samples(self.inputs))[: self.sample_count]
            inputs = select_samples(self.inputs, indices)
        order = random.permutation(count_samples(inputs))
        labels: Array
        if probe.task == "regression":
            targets = probe.labels.reshape(len(probe.labels), -1)
            labels = targets.mean(axis=0) + targets.std(axis=0) * (order[:, None] % 2 * 2 - 1)
        else:
            labels = order % probe.compute_signature(layout.arrays).output_count
        seed = int(np.random.default_rng([self.seed, server_round]).integers(2**63))
        return IndicatorTask(
            inputs, labels, self.epochs, self.learning_rate, self.distance_weight, seed
        )

    def detect(self, updates: Updates) -> Detection:
        if self._task is None:
            return Detection(np.ones(len(updates)), note=_NO_INDICATOR_NOTE)
        layout, scores, reasons = updates.layout, [], []
        for model in updates.models:
            accuracies = self._compute_class_accuracies(layout, model, self._task)
            scores.append(accuracy := accuracies.max())
            reason = format_reason(
                "indicator_preserved",
                target_class=int(accuracies.argmax()),
                accuracy=accuracy,
                threshold=self.accuracy_threshold,
            )
            reasons.append(reason if accuracy >= self.accuracy_threshold else "")
        if all(reasons):
            # A model that cannot fit the task may assign every input to one class, whoever trains
            # it. The task counts as learned if its accuracy is nearer to 1 than to chance.
            accuracies = self._compute_class_accuracies(layout, layout.arrays, self._task)
            if accuracies.mean() < (1 + 1 / len(accuracies)) / 2:
                return Detection(np.ones(len(updates)), np.array(scores), note=_NOT_LEARNED_NOTE)
        return Detection.from_reasons(reasons, np.array(scores))

    def _compute_class_accuracies(
        self, layout: Layout, model: Sequence[Array], task: IndicatorTask
    ) -> Floats:
        parts = dict(enumerate(model)) | self._statistics
        arrays = [layout.cast_array(*part) for part in parts.items()]
        network, labels = self._evaluator.load_model(arrays), task.labels
        batches = np.array_split(np.arange(len(labels)), -(-len(labels) // _BATCH_SIZE))
        outputs = np.concatenate([network(select_samples(task.inputs, b))[0] for b in batches])
        if self._evaluator.task == "regression":
            # The low and the high target are classes 0 and 1, and an output predicts the nearer.
            targets = np.unique(labels, axis=0)
            predictions, labels = (
                np.square(rows[:, None] - targets).sum(axis=2).argmin(axis=1)
                for rows in (outputs, labels)
            )
        else:
            predictions = outputs.argmax(axis=1)
        accuracies: Floats = np.bincount(labels, predictions == labels) / np.bincount(labels)
        return accuracies
