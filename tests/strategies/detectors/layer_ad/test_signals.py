"""Each signal's formula and requirement. test_sparse_trigger.py tests the trigger's formula."""

from dataclasses import replace

import numpy as np
import pytest

from fed_app.strategies import Probe, Updates
from fed_app.strategies.detectors.layer_ad import features
from fed_app.strategies.detectors.layer_ad.measurement import SignalSet
from fed_app.strategies.detectors.layer_ad.signals import SIGNAL_CLASSES

RNG = np.random.default_rng(0)
WEIGHTS, INPUTS = RNG.normal(size=(3, 8)), RNG.normal(size=(40, 8))
LABELS = (INPUTS @ WEIGHTS.T).argmax(axis=1)
DELTAS = RNG.normal(size=(6, 3, 8))
CLUSTERED_DELTAS = np.repeat(DELTAS[:2], 3, axis=0) + 0.1 * DELTAS[::-1]


def load_network(model):
    return lambda batch: (batch @ model[0].T, lambda gradient: gradient @ model[0])


PROBE = Probe(INPUTS, LABELS, load_network, compute_layer_inputs=lambda _, batch: {0: batch})


def measure_round(deltas=DELTAS, *, counts=None, trusted_clients=(), **options):
    options = {"probe": None, "anchor_fn": None, "output_layer": 0, "max_clients": 9} | options
    weights = WEIGHTS[: deltas.shape[1]]
    models = {str(client): [weights + delta] for client, delta in enumerate(deltas)}
    updates = Updates.of(models, [weights], weights=counts)
    return SignalSet(**options).measure_round(updates, trusted_clients, np.random.default_rng(0))


def measure_statistics(*arguments, **options):
    values = features.stack_statistics(measure_round(*arguments, **options))
    return dict(zip(features.STATISTIC_NAMES, values.T, strict=True))


def test_subset_has_statistics_of_round_with_only_its_clients():
    def build_context(rows):
        models = {str(row): [WEIGHTS + DELTAS[row]] for row in rows}
        signals = SignalSet(probe=PROBE, anchor_fn=None, output_layer=0, max_clients=9)
        updates = Updates.of(models, [WEIGHTS])
        return signals, signals.build_context(updates, (), np.random.default_rng(0))

    rows = np.arange(1, len(DELTAS))
    signals, context = build_context(range(len(DELTAS)))
    whole = signals.measure_context(context)
    subset = signals.measure_subset(context, whole, rows)
    expected = SignalSet.measure_context(*build_context(rows))
    for code, signal in signals.signals.items():
        if code in whole.statistics:
            values = expected.statistics[code] if signal.uses_cut else whole.statistics[code][rows]
            np.testing.assert_allclose(subset.statistics[code], values, atol=1e-5)


def compute_top_eigenvalue(delta, moment, ridge):
    """Return the top eigenvalue of Δ λ(Σ + λI)⁻¹ Δᵀ / ‖Δ‖², and the sum of its eigenvalues."""
    whitened = delta @ np.linalg.inv(moment / ridge + np.eye(len(moment))) @ delta.T
    return np.array([np.linalg.eigvalsh(whitened)[-1], whitened.trace()]) / np.vdot(delta, delta)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"trusted_clients": ["absent"]}, {"apart_from_anchor"}),
        ({"output_layer": False}, {"class_bias"}),
        ({"deltas": DELTAS[:1]}, {"peer_spike"}),
        ({"probe": None}, {"fails_on_server_samples", "whitened_spike", "trigger_detected"}),
        ({"probe": replace(PROBE, compute_layer_inputs=None)}, {"whitened_spike"}),
        ({"probe": replace(PROBE, inputs=INPUTS.astype(int))}, {"trigger_detected"}),
        ({"probe": replace(PROBE, load=lambda m: lambda x: x @ m[0].T)}, {"trigger_detected"}),
        ({"probe": replace(PROBE, labels=INPUTS[:, :3], task="regression")}, {"class_bias"}),
        ({"deltas": DELTAS[:, :2], "probe": replace(PROBE, labels=LABELS % 2)}, {"class_bias"}),
    ],
)
def test_signal_is_skipped_without_its_requirement(options, expected):
    measurement = measure_round(**{"probe": PROBE, "trusted_clients": ["0"]} | options)
    assert {signal.code for signal in SIGNAL_CLASSES} - measurement.statistics.keys() == expected
    ones = np.ones(len(features.STATISTIC_NAMES))
    values = features.compute_features(measurement, ones, ones)
    for index, signal in enumerate(SIGNAL_CLASSES):
        assert values[:, index == features.FEATURE_SIGNALS].any() == (signal.code not in expected)


def test_graph_cluster_matches_formula():
    statistics = measure_statistics(CLUSTERED_DELTAS)
    edges = np.corrcoef(CLUSTERED_DELTAS.reshape(6, -1))[0]
    assert statistics["edge_within"][0] == pytest.approx(edges[1:3].mean())
    assert statistics["edge_across"][0] == pytest.approx(edges[3:].mean())
    assert statistics["heaviest_edge"][0] == pytest.approx(edges[1:].max())
    assert statistics["uniqueness"][0] == pytest.approx(np.log(1.001 - edges[1:].max()))


def test_update_norm_matches_formula():
    statistics = measure_statistics(np.multiply.outer([1, 2, 8], DELTAS[0]), counts=[5, 50, 10])
    np.testing.assert_allclose(np.exp(statistics["norm_ratio"]), [0.5, 1, 4])
    np.testing.assert_allclose(np.exp(statistics["count_ratio"]), [0.5, 5, 1])


def test_weight_growth_matches_formula():
    statistics = measure_statistics(np.array([0.1 * WEIGHTS, -WEIGHTS, 0 * WEIGHTS, DELTAS[0]]))
    cosine = np.vdot(DELTAS[0], WEIGHTS) / np.linalg.norm(DELTAS[0]) / np.linalg.norm(WEIGHTS)
    np.testing.assert_allclose(statistics["mean_growth"], [1, -1, 0, cosine])


def test_class_bias_matches_formula():
    # Each row holds a client's update for three classes. The updates have norms √8 and 3 × √8.
    statistics = measure_statistics(
        np.repeat([[1, 0, 0], [1, 0, 0], [-2, 2, 1], [-2, 2, 1]], 8).reshape(4, 3, 8)
    )
    for name in "own_bias", "cluster_bias":
        np.testing.assert_allclose(statistics[name][1:3], [1, np.log(3 * 4 / 9) / np.log(3)])
    dominance = np.log((1 + 2 / 3) ** 2 / (2 / 3) ** 2)
    np.testing.assert_allclose(statistics["cut_dominance"][1:3], [dominance, -dominance])
    np.testing.assert_allclose(statistics["cut_alignment"][1:3], np.array([0.6, -0.4]) * dominance)


def test_anchor_correlation_matches_formula():
    edges = np.corrcoef(DELTAS.reshape(6, -1))
    trusted = measure_statistics(trusted_clients=["0", "1"])["anchor_edge"]
    np.testing.assert_allclose(trusted[2:], edges[:2, 2:].mean(axis=0))
    server = measure_statistics(anchor_fn=lambda _, model: [model[0] + DELTAS[3]])["anchor_edge"]
    np.testing.assert_allclose(server, edges[3])


@pytest.mark.parametrize("label_count", [2, 3])
def test_sample_fit_matches_formula(label_count):
    # With centered inputs, centering the logits changes no prediction.
    inputs = np.concatenate([INPUTS, -INPUTS])
    predictions = (inputs @ WEIGHTS.T).argmax(axis=1)
    labels = np.minimum(predictions, label_count - 1)
    deltas = np.array([0 * WEIGHTS, np.roll(WEIGHTS, 1, axis=0) - WEIGHTS, -WEIGHTS, WEIGHTS])
    statistics = measure_statistics(deltas, probe=Probe(inputs, labels, load_network))
    accuracies = np.array([(labels == (predictions + shift) % 3).mean() for shift in (0, 1)])
    np.testing.assert_allclose(statistics["accuracy"][:2], 1.5 * accuracies - 0.5)
    np.testing.assert_allclose(statistics["permutation"][:2], 1.5 * (1 - accuracies), atol=1e-12)
    assert statistics["loss"][2] == pytest.approx(np.log(1.01))
    assert statistics["top_class_share"][2] == pytest.approx(0)
    assert statistics["spread_change"][3] == pytest.approx(np.log(2), abs=0.01)
    assert statistics["loss_change"][0] == statistics["descent"][0] == 0
    assert statistics["descent"][2] == pytest.approx(-statistics["descent"][3])


@pytest.mark.parametrize("sample_count", [5, 40])
def test_whitened_spike_matches_formula(sample_count):
    inputs = INPUTS[:sample_count]
    probe = replace(PROBE, inputs=inputs, labels=LABELS[:sample_count])
    statistics, moment = measure_statistics(probe=probe), inputs.T @ inputs
    top, total = compute_top_eigenvalue(DELTAS[0], moment, 0.1 * moment.trace() / 8)
    assert np.exp(statistics["first_spike"][0]) == pytest.approx(top + 1e-6)
    assert np.exp(statistics["last_rank_one_share"][0]) == pytest.approx(top / total + 1e-6)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e200])
def test_whitened_spike_is_finite_if_layer_inputs_overflow(value):
    probe = replace(PROBE, compute_layer_inputs=lambda _, batch: {0: value * batch})
    assert np.isfinite(measure_round(probe=probe).statistics["whitened_spike"]).all()


def test_peer_spike_matches_formula():
    # 40 clients fill more than one batch. The last has an input direction that no other has.
    deltas = np.repeat(DELTAS[:1] * (np.arange(8) < 3), 40, axis=0)
    deltas[-1, :, 7] = 2
    statistics, peer = measure_statistics(deltas), deltas[0] / np.linalg.norm(deltas[0])
    expected = np.log(compute_top_eigenvalue(deltas[-1], peer.T @ peer, 0.1 / 8)[0])
    for name in "max_peer_spike", "median_peer_spike":
        assert statistics[name][-1] == pytest.approx(expected, abs=1e-3)
    assert statistics["peer_spike_asymmetry"][-1] > 2
    np.testing.assert_allclose(statistics["peer_spike_asymmetry"][:-1], 0, atol=0.05)
    assert statistics["spike_agreement"][1] == pytest.approx(1, abs=1e-5)
