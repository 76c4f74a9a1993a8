"""Sparse trigger inversion."""

import numpy as np

from ....arrays import Floats, Indices, State
from ...detector import FoundTrigger
from ..config import CONFIG
from ..samples import RoundSamples
from ..trigger_search import Triggers, TriggerSearch
from .class_bias import compute_class_directions
from .signal import Requirement, RoundContext, Signal

# The evidence from which the global model is audited for a trigger. It excludes no client.
AUDIT_EVIDENCE = 1.5
_MAX_SCORE = 20.0


class SparseTrigger(Signal):
    """The effect on a client's model of the best sparse pattern found in any model.

    score = (gain − max(global gain, 0)) / unit − penalty, where a gain is the rise of the target's
    log-odds under the pattern. A pattern's evidence is the norm of its highest scores. The patterns
    with the most evidence are stored, and scored again in later rounds. The `untargeted`
    statistics are those of a pattern that makes predictions wrong, whatever the class.
    """

    code = "trigger_detected"
    requirement = Requirement.INPUT_GRADIENTS
    statistics = (
        *("trigger_score", "trigger_flip_rate", "global_trigger_gain", "trigger_evidence"),
        *("top_trigger_score", "top_trigger_flip_rate", "own_trigger_score", "noise_gain"),
        *("untargeted_score", "untargeted_flip_rate", "global_untargeted_gain"),
    )

    def __init__(self) -> None:
        self.triggers: Triggers | None = None
        self._evidence = np.zeros(0)
        self._targets = np.zeros(0, np.intp)
        # The last round's triggers with at least `AUDIT_EVIDENCE`.
        self.strong_triggers: list[FoundTrigger] = []

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        samples = context.samples
        search = TriggerSearch(samples, context.rng)
        units = search.compute_units(samples.log_odds)
        noise_gains = samples.map_client_models(
            lambda row, model: search.compute_noise_gains(model, samples.log_odds[row])
        )
        noise_gains -= search.compute_noise_gains(
            samples.load_global_model(), samples.global_log_odds
        )
        triggers, own_scores = _search_clients(context, search, units, noise_gains)
        if self.triggers:
            triggers = Triggers.concatenate(self.triggers, triggers)
        tested = Triggers.concatenate(triggers, _search_untargeted(context, search, units))
        effects = samples.map_client_models(
            lambda row, model: search.compute_effects(model, samples.log_odds[row], tested)
        )
        results = np.array(
            _score_effects(samples, search, tested, effects, units[:, tested.targets])
        )
        scores, flip_rates, global_gains = results[..., :-1]
        top_scores = np.sort(scores.clip(0), axis=0)[-CONFIG.shared_trigger_count :]
        evidence = np.linalg.norm(top_scores, axis=0)
        self._store_triggers(triggers, evidence)
        self.strong_triggers = [
            search.build_trigger(int(triggers.targets[row]), triggers.patterns[row])
            for row in _select_best_per_class(evidence, triggers.targets)
            if evidence[row] >= AUDIT_EVIDENCE
        ]
        rows, best, top = np.arange(len(scores)), scores.argmax(axis=1), evidence.argmax()
        self._targets = triggers.targets[best]
        return [
            scores[rows, best],
            flip_rates[rows, best],
            global_gains[rows, best],
            evidence[best],
            scores[:, top],
            flip_rates[:, top],
            np.fmax(own_scores, scores[rows, best]),
            (noise_gains / units[:, :-1]).max(axis=1),
            *results[..., -1],
        ]

    def _store_triggers(self, triggers: Triggers, evidence: Floats) -> None:
        """Raise the `evidence` of stored triggers to its decayed value, and store the best."""
        stored = slice(len(self._evidence))
        evidence[stored] = np.maximum(evidence[stored], CONFIG.evidence_decay * self._evidence)
        best = _select_best_per_class(evidence, triggers.targets)[: CONFIG.shared_trigger_count - 1]
        self.triggers, self._evidence = triggers.select_rows(best), evidence[best]

    def describe_client(self, row: int) -> str:
        return f"target_class={self._targets[row]}, "

    def state_dict(self) -> State:
        if self.triggers is None:
            return {}
        targets, patterns = self.triggers
        return {"targets": targets, "triggers": patterns, "evidence": self._evidence}

    def load_state_dict(self, state: State) -> None:
        has_triggers = "triggers" in state
        self.triggers = Triggers(state["targets"], state["triggers"]) if has_triggers else None
        self._evidence = state["evidence"] if has_triggers else np.zeros(0)


def _search_clients(
    context: RoundContext, search: TriggerSearch, units: Floats, noise_gains: Floats
) -> tuple[Triggers, Floats]:
    """Return the best triggers in the clients' models, and each client's best own score."""
    count = len(context.updates)
    rows = np.sort(context.rng.permutation(count)[: CONFIG.max_search_count])
    targets = _select_targets(context, noise_gains)[rows]
    triggers, scores = _search_models(context.samples, search, units, rows, targets)
    own_scores = np.full(count, np.nan)
    own_scores[rows] = scores.reshape(targets.shape).max(axis=1)
    best = np.union1d(
        np.argsort(-scores, kind="stable")[: CONFIG.shared_trigger_count - 1],
        _select_best_per_class(scores, triggers.targets)[: CONFIG.shared_trigger_count],
    )
    return triggers.select_rows(best), own_scores


def _search_untargeted(context: RoundContext, search: TriggerSearch, units: Floats) -> Triggers:
    """Return the best untargeted pattern in two random models from each side of the cut."""
    order, side = context.rng.permutation(len(units)), context.cut.side
    rows = np.concatenate([order[side[order]][:2], order[~side[order]][:2]])
    targets = np.full((len(rows), 1), search.any_other_class)
    triggers, scores = _search_models(context.samples, search, units, rows, targets)
    return triggers.select_rows(scores.argmax()[None])


def _search_models(
    samples: RoundSamples, search: TriggerSearch, units: Floats, rows: Indices, targets: Indices
) -> tuple[Triggers, Floats]:
    """Return a trigger and its score for each of `targets`, which has a row for each of `rows`."""
    search.prepare_targets(targets)
    found, effects = [], []
    for row, row_targets in zip(rows, targets, strict=True):
        model = samples.load_client_model(row)
        found.append(search.search_model(model, units[row], row_targets))
        effects.append(search.compute_effects(model, samples.log_odds[row], found[-1]))
    triggers, unit = Triggers.concatenate(*found), units[rows[:, None], targets].ravel()
    return triggers, _score_effects(samples, search, triggers, np.hstack(effects), unit)[0]


def _select_targets(context: RoundContext, noise_gains: Floats) -> Indices:
    """Return two classes per client: the one that noise raises most, and the most updated one.

    If they are equal, the second is random, so an attacker that hides both signs is still searched.
    """
    first, second = np.nan_to_num(noise_gains).argmax(axis=1), context.samples.raised_classes
    class_count = noise_gains.shape[1]
    if context.output_layer:
        directions = compute_class_directions(context)
        if directions.shape[1] == class_count:
            second = np.vecdot(directions, directions).argmax(axis=1)
    other = (first + context.rng.integers(1, class_count, len(first))) % class_count
    return np.stack([first, np.where(first == second, other, second)], axis=1)


def _score_effects(
    samples: RoundSamples, search: TriggerSearch, triggers: Triggers, effects: Floats, units: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the scores, the probability gains beyond the global model's, and its gains."""
    model, count = samples.load_global_model(), len(triggers.targets)
    step = CONFIG.sample_count // CONFIG.test_sample_count  # Limits the batch size.
    parts = (triggers.select_rows(slice(start, start + step)) for start in range(0, count, step))
    global_gains, global_flip_rates = np.hstack(
        [search.compute_effects(model, samples.global_log_odds, part) for part in parts]
    )
    gains, flip_rates = np.moveaxis(effects, -2, 0)
    # Unlearning the global model's negative gain is no evidence of a trigger.
    scores = (gains - global_gains.clip(0)) / units - search.compute_penalties(triggers)
    # A model that overflows under a pattern must not escape its score.
    scores = np.nan_to_num(scores, nan=_MAX_SCORE).clip(-_MAX_SCORE, _MAX_SCORE)
    return scores, flip_rates - global_flip_rates.clip(0), global_gains / units


def _select_best_per_class(scores: Floats, targets: Indices) -> Indices:
    """Return the index of each target's best score, in descending order of score."""
    order = np.argsort(-scores, kind="stable")
    return order[np.sort(np.unique(targets[order], return_index=True)[1])]
