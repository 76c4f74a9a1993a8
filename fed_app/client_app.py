"""The ClientApp, which selects the simulated or the deployed client."""

import gc
import sys
from functools import cache
from importlib import import_module

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp


def _is_simulation() -> bool:
    """Return whether this process is a Ray actor, without trusting messages or configs."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@cache
def _import_deployed_client() -> None:
    """Import PyTorch without garbage collections, which would take a tenth of the time."""
    gc.disable()
    try:
        import_module("fed_app.clients.deployed")
        gc.freeze()  # Later collections skip the imported objects too.
    finally:
        gc.enable()


def build_client(context: Context) -> Client:
    """Return the client for one message."""
    if _is_simulation():
        # Imported here, since a real node pays for its imports in every round.
        from fed_app.clients.hosting import SimulatedNode

        return SimulatedNode()
    _import_deployed_client()
    from fed_app.clients.deployed import DeployedNode

    return DeployedNode(context.node_id, context.node_config).to_client()


app = ClientApp(build_client)
