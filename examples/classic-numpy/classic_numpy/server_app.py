"""The ServerApp, which uses `LayerAD` instead of `FedAvg`."""

from collections.abc import Callable

import numpy as np
from flwr.common import Context, Metrics, NDArray, NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from classic_numpy import task
from fed_app.strategies import LayerAD, Probe

type Backward = Callable[[NDArray], NDArray]


def evaluate_model(
    server_round: int, model: NDArrays, config: dict[str, Scalar]
) -> tuple[float, Metrics]:
    inputs, labels = task.load_data(seed=1000)
    probabilities = task.predict_probabilities(model, inputs)
    accuracy = float(np.mean(probabilities.argmax(axis=1) == labels))
    print(f"round {server_round}: accuracy {accuracy:.3f}")
    loss = float(-np.log(probabilities[np.arange(len(labels)), labels]).mean())
    return loss, {"accuracy": accuracy}


def load_network(model: NDArrays) -> Callable[[NDArray], tuple[NDArray, Backward]]:
    """Return a function from a batch to its logits and to their backward pass."""
    weight, bias = model
    return lambda batch: (batch @ weight + bias, lambda gradient: gradient @ weight.T)


def log_shards(reports: list[tuple[int, Metrics]]) -> Metrics:
    print("averaged shards", sorted(int(metrics["shard"]) for _, metrics in reports))
    return {}


def build_server(context: Context) -> ServerAppComponents:
    strategy = LayerAD(
        probe=Probe(*task.load_data(seed=2000, sample_count=200), load_network),
        fraction_evaluate=0.0,
        min_fit_clients=12,
        min_available_clients=12,
        initial_parameters=ndarrays_to_parameters(task.build_initial_model()),
        evaluate_fn=evaluate_model,
        fit_metrics_aggregation_fn=log_shards,
    )
    config = ServerConfig(num_rounds=int(context.run_config["rounds"]))
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=build_server)
