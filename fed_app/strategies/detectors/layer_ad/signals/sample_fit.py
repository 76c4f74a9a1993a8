"""How well a client's model fits the server's samples."""

import numpy as np

from ....arrays import Floats, divide_or_zero
from ....probe import compute_log_softmax
from ..samples import RoundSamples, average_where, center_logits, compute_log_odds
from .signal import Requirement, RoundContext, Signal


class SampleFit(Signal):
    """The loss and the accuracy on the server's samples, also relative to the global model's.

    Label skew adds a constant to each class's logit, so `accuracy` uses logits centered over the
    samples. `permutation` is the accuracy gained by renaming the predicted classes: flipped labels
    raise it, and shifted inputs do not. `descent` is the cosine between the change of the centered
    logits and the negative gradient of the loss. For the class that the client raises most,
    `class_margin_gain` is how much better it separates that class than the global model, and
    `class_recall_gap` is the global model's recall of it minus its mean recall: the few holders of
    a class teach it, and attackers do not. Each is also computed for the mean logits of the
    client's side of the cut, in which label skew cancels.
    """

    code = "fails_on_server_samples"
    responds_to_adversarial_training = True
    requirement = Requirement.FORWARD_PASS
    uses_cut = True
    statistics = tuple(
        prefix + name
        for prefix in ("", "cluster_")
        for name in (
            *("loss", "loss_change", "accuracy", "accuracy_change"),
            *("permutation", "top_class_share", "spread_change", "descent"),
            *("class_margin_gain", "class_recall_gap"),
        )
    )

    def compute_statistics(self, context: RoundContext) -> list[Floats]:
        samples = context.samples
        cluster_logits = context.cut.average_by_side(samples.logits)
        return _evaluate_logits(samples.logits, samples) + _evaluate_logits(cluster_logits, samples)


def _evaluate_logits(client_logits: Floats, samples: RoundSamples) -> list[Floats]:
    logits = np.concatenate([client_logits, samples.global_logits[None]])
    log_probabilities, members = compute_log_softmax(logits), samples.is_member.T
    probabilities, chance = np.exp(log_probabilities), 1 / len(samples.classes)
    losses = (log_probabilities * members).sum(axis=2).mean(axis=1) / np.log(chance)
    loss = np.log(losses + 0.01)
    centered = center_logits(logits)
    is_predicted = centered.argmax(axis=2)[:, None] == samples.classes[:, None]
    # Only the samples' labels get a column, so memory is linear in the number of classes.
    labels = np.unique(samples.labels)
    confusion = is_predicted @ members[:, labels].astype(float) / len(members)
    correct_shares = (is_predicted & samples.is_member).sum(axis=2) / len(members)
    accuracy = (correct_shares.sum(axis=1) - chance) / (1 - chance)
    renamed_accuracy = (confusion.max(axis=2).sum(axis=1) - chance) / (1 - chance)
    top_share = (probabilities.mean(axis=1).max(axis=1) - chance) / (1 - chance)
    spread = np.log(centered.std(axis=(1, 2)) + 0.01)
    changes = (centered[:-1] - centered[-1]).reshape(len(client_logits), -1)
    errors = (members - probabilities[-1]).ravel()
    norms = np.linalg.norm(changes, axis=1) * np.linalg.norm(errors)
    return [
        loss[:-1],
        loss[:-1] - loss[-1],
        accuracy[:-1],
        accuracy[:-1] - accuracy[-1],
        (renamed_accuracy - accuracy)[:-1],
        top_share[:-1],
        spread[:-1] - spread[-1],
        divide_or_zero(changes @ errors, norms),
        *_evaluate_raised_class(logits, samples),
    ]


def _evaluate_raised_class(logits: Floats, samples: RoundSamples) -> list[Floats]:
    """Return the two statistics of each client's raised class. `logits` ends with the global's."""
    log_odds, is_member = compute_log_odds(logits), samples.is_member
    other_means = average_where(log_odds, ~is_member)
    margins = divide_or_zero(average_where(log_odds, is_member) - other_means, log_odds.std(axis=2))
    raised = (other_means[:-1] - other_means[-1]).argmax(axis=1)
    recalls = average_where(logits[-1].argmax(axis=1) == samples.labels, is_member)
    return [
        margins[np.arange(len(raised)), raised] - margins[-1, raised],
        recalls[raised] - recalls[is_member.any(axis=1)].mean(),
    ]
