"""Computes the server's reference update, which FLTrust compares with client updates."""

from flwr.common import NDArrays
from torch import nn

from fed_app.clients.training_client import TrainingClient
from fed_app.config.scenario import Scenario
from fed_app.config.seeds import derive_secret_seed
from fed_app.server.federation import ServerData
from fed_app.strategies import AnchorFn
from fed_app.tasks.building import build_task


def build_anchor_fn(scenario: Scenario, federation: ServerData, model: nn.Module) -> AnchorFn:
    """Return a function that runs a client training job on the server's anchor samples."""
    if federation.secret:
        seed = derive_secret_seed(federation.secret, "anchor training")
        scenario = scenario.model_copy(update={"seed": seed})
    task = build_task(scenario, federation.classes)
    client = TrainingClient(model, task, federation.anchor, scenario, scenario.clients)

    def train_anchor(server_round: int, arrays: NDArrays) -> NDArrays:
        return client.fit(arrays, {"round": server_round})[0]

    return train_anchor
