"""The values of `adversarial.loss`."""

from fed_app.config.registry import Entry, Registry, is_import_path

# The declared loss of a client that trains with no adversarial loss.
STANDARD = "standard"
# The length limit of a declared loss name, which is client input that `clients.csv` stores.
MAX_DECLARED_LENGTH = 256

_MODULE = "fed_app.training.adversarial_losses"

LOSSES = Registry(
    {
        "min-max": Entry(
            f"{_MODULE}:generate_adversarial_examples", "Cross-entropy on adversarial examples"
        ),
        "trades": Entry(
            f"{_MODULE}:compute_trades_loss", "Cross-entropy, plus beta × the KL divergence"
        ),
        "mart": Entry(
            f"{_MODULE}:compute_mart_loss", "Like TRADES, with more weight on misclassified samples"
        ),
        "n-fgsm": Entry(
            f"{_MODULE}:generate_n_fgsm_examples",
            "Like min-max, with noise and one step instead of PGD",
        ),
        "calfat": Entry(
            f"{_MODULE}:compute_calfat_loss", "Calibrates the logits to the client's class counts"
        ),
    }
)
# These entries generate adversarial examples, whose cross-entropy is the loss.
GENERATOR_ENTRIES = frozenset({"min-max", "n-fgsm"})


def is_adversarial_loss(declared_loss: object) -> bool:
    """Return whether a client's `declared_loss` is a name in `LOSSES` or an import path."""
    if not isinstance(declared_loss, str) or len(declared_loss) > MAX_DECLARED_LENGTH:
        return False
    return declared_loss in LOSSES or is_import_path(declared_loss)
