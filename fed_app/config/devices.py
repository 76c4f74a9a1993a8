"""What the settings imply about training on a GPU, before any data or model is loaded."""

from fed_app.config.scenario import Scenario

# The built-in models with fused CPU kernels.
SMALL_MODELS = ("lenet", "mlp")


def prefers_cpu(scenario: Scenario) -> bool:
    """Return whether the clients train on the CPU, unless a round has very many samples."""
    is_small = scenario.model.name in SMALL_MODELS and not scenario.model.options
    return scenario.device == "cpu" or (scenario.device == "auto" and is_small)
