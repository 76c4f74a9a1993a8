"""DeepSight (Rieger et al., NDSS 2022)."""

import numpy as np

from ..arrays import Array, Floats, Indices, State, divide_or_zero
from ..layout import Layout
from ..noise_inputs import sample_noise
from ..output_layer import OutputLayer, OutputLayerOption, find_bias_index, find_output_layer
from ..probe import Probe, compute_log_softmax
from ..seed import decode_seed, encode_seed, resolve_seed
from ..updates import Updates
from ..verdict import format_reason
from .detector import Detection, Detector

_NOISE_SET_COUNT = 3
_BATCH_SIZE = 250
# The bound on a log-probability ratio, which keeps squared distances between ratios finite.
_MAX_LOG_RATIO = 100.0
_NO_CLASSES_NOTE = "the model has no output layer with a row per class, so none was excluded"


class DeepSightDetector(Detector):
    """Excludes the clusters in which at least `suspect_fraction` of the clients are suspects.

    Class c's energy is (|Δbias[c]| + Σ |Δweight[c]|)² in the output layer, normalized to sum to 1.
    A client's score counts the classes above max(0.01, 1 / classes) × its top energy, and a suspect
    scores at most half the median. HDBSCAN clusters the energies, the bias updates' cosines and,
    with `probe`, the output ratios on noise, and then the mean of those clusterings. Assumes that
    f < n/2, and that attackers have more homogeneous labels than honest clients.
    """

    def __init__(
        self,
        *,
        probe: Probe | None = None,
        output_layer: OutputLayerOption = None,
        suspect_fraction: float = 1 / 3,
        sample_count: int = 20_000,
        min_cluster_size: int = 5,
        seed: int | None = None,
    ) -> None:
        if not 0 < suspect_fraction <= 1:
            raise ValueError(
                f"suspect_fraction must be above 0 and at most 1, not {suspect_fraction}"
            )
        for name, value, minimum in [
            ("sample_count", sample_count, 1),
            ("min_cluster_size", min_cluster_size, 2),
        ]:
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        # Not `probe`, since `confirm_bounds` would read its samples as clean data.
        self._evaluator = probe
        self.output_layer = output_layer
        self.suspect_fraction = suspect_fraction
        self.sample_count = sample_count
        self.min_cluster_size = min_cluster_size
        self.seed = resolve_seed(seed)

    def state_dict(self) -> State:
        return {"seed": encode_seed(self.seed)}

    def load_state_dict(self, state: State) -> None:
        self.seed = decode_seed(state["seed"])

    def check_model(self, layout: Layout) -> None:
        if self._evaluator:
            self._evaluator.check_model(layout)
        self._find_output_layer(layout)

    def _find_output_layer(self, layout: Layout) -> OutputLayer | None:
        probe = self._evaluator
        if probe and probe.task == "regression":
            return None
        class_count = probe.compute_signature(layout.arrays).output_count if probe else None
        return find_output_layer(layout, self.output_layer, class_count)

    def detect(self, updates: Updates) -> Detection:
        if not (layer := self._find_output_layer(updates.layout)):
            return Detection(np.ones(len(updates)), note=_NO_CLASSES_NOTE)
        energies, biases = compute_class_energies(updates, layer)
        factor = max(0.01, 1 / energies.shape[1])
        scores = (energies > factor * energies.max(axis=1, keepdims=True)).sum(axis=1).astype(float)
        boundary = float(np.median(scores)) / 2
        is_suspect = scores <= boundary
        labels = np.full(len(updates), -1)
        # Clusters cannot change the result without a suspect, and HDBSCAN finds none or several.
        if is_suspect.any() and len(updates) >= 2 * self.min_cluster_size:
            labels = self._cluster_clients(updates, energies, biases)
        reasons = []
        for row, label in enumerate(labels):
            if label < 0:
                is_excluded = is_suspect[row]
                reason = format_reason(
                    "few_updated_classes", class_count=scores[row], threshold=boundary
                )
            else:
                fraction = is_suspect[labels == label].mean()
                is_excluded = fraction >= self.suspect_fraction
                reason = format_reason(
                    "suspect_cluster", suspect_fraction=fraction, threshold=self.suspect_fraction
                )
            reasons.append(reason if is_excluded else "")
        return Detection.from_reasons(reasons, scores)

    def _cluster_clients(self, updates: Updates, energies: Floats, biases: Floats) -> Indices:
        """Return each client's cluster label, or -1, from the ensemble of clusterings."""
        from scipy.spatial.distance import cdist
        from sklearn.metrics.pairwise import cosine_distances

        matrices = [self._compute_separation(cdist(energies, energies))]
        if biases.any():
            matrices.append(self._compute_separation(cosine_distances(biases)))
        if self._evaluator:
            random = np.random.default_rng([self.seed, updates.round])
            ratio_sets = [
                compute_output_ratios(updates, self._evaluator, self.sample_count, random)
                for _ in range(_NOISE_SET_COUNT)
            ]
            separations = [self._compute_separation(cdist(rows, rows)) for rows in ratio_sets]
            matrices.append(np.mean(separations, axis=0))
        return self._run_hdbscan(np.mean(matrices, axis=0))

    def _compute_separation(self, distances: Floats) -> Floats:
        """Return 0 for each pair of clients in one cluster, and 1 for the other pairs."""
        labels = self._run_hdbscan(distances)
        separation: Floats = ((labels[:, None] != labels) | (labels < 0)).astype(float)
        np.fill_diagonal(separation, 0.0)
        return separation

    def _run_hdbscan(self, distances: Floats) -> Indices:
        from sklearn.cluster import HDBSCAN

        # scikit-learn's `min_samples` counts the point itself, unlike that of the hdbscan package.
        clustering = HDBSCAN(
            min_cluster_size=self.min_cluster_size,
            min_samples=self.min_cluster_size + 1,
            metric="precomputed",
            copy=True,
        )
        labels: Indices = clustering.fit_predict(distances)
        return labels


def compute_class_energies(updates: Updates, layer: OutputLayer) -> tuple[Floats, Floats]:
    """Return the paper's NEUPs and the bias updates, each with shape (clients, classes)."""
    arrays, index = updates.layout.arrays, layer.array_index
    base, shape = updates.get_global_layer(index), arrays[index].shape
    input_axes = tuple(np.delete(np.arange(len(shape)), layer.class_axis).tolist())
    sums = np.array(
        [
            np.abs(model[index] - base).reshape(shape).sum(input_axes, np.float64)
            for model in updates.models
        ]
    )
    biases, bias = np.zeros_like(sums), find_bias_index(updates.layout, index)
    if bias is not None and arrays[bias].size == sums.shape[1]:
        biases += [model[bias] - updates.get_global_layer(bias) for model in updates.models]
    squares = np.square(sums + np.abs(biases))
    return divide_or_zero(squares, squares.sum(axis=1, keepdims=True)), biases


def compute_output_ratios(
    updates: Updates, probe: Probe, sample_count: int, random: np.random.Generator
) -> Floats:
    """Return the paper's DDifs: the mean on noise of client / global probability, by class."""
    layout = updates.layout
    models = [[layout.cast_array(*part) for part in enumerate(model)] for model in updates.models]
    totals: Array = np.zeros(())
    for start in range(0, sample_count, _BATCH_SIZE):
        batch = sample_noise(probe.inputs, min(_BATCH_SIZE, sample_count - start), random)
        logits = [probe.load_model(arrays)(batch)[0] for arrays in (layout.arrays, *models)]
        with np.errstate(invalid="ignore"):  # A client's logits can overflow.
            logs = compute_log_softmax(np.array(logits, np.float64))
            totals = totals + np.exp(np.fmin(logs[1:] - logs[0], _MAX_LOG_RATIO)).sum(axis=1)
    return totals / sample_count
