"""The ServerApp, with `LayerAD` in place of `FedAvg`."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fed_app.server.probe import torch_probe
from fed_app.strategies.message import LayerAD
from message_lora import data, task

PROBE_SIZE = 100

app = ServerApp()


@app.main()
def run_server(grid: Grid, context: Context) -> None:
    config = context.run_config
    train_samples, test_samples = data.load_splits(str(config["data-path"]))
    classifier = task.load_classifier(str(config["model"]))
    arrays = ArrayRecord(classifier.get_weights())

    options = {"fraction_evaluate": 0.0, "min_train_nodes": 10, "min_available_nodes": 10}
    if config["defended"]:
        inputs, labels = classifier.tokenize_samples(train_samples[-PROBE_SIZE:])
        probe = torch_probe(classifier.model, inputs, labels)
        strategy = LayerAD(probe=probe, **options)
    else:
        strategy = FedAvg(**options)
    result = strategy.start(grid, arrays, int(config["rounds"]))

    classifier.set_weights(result.arrays.to_torch_state_dict())
    non_target_samples = [sample for sample in test_samples if sample[1] != data.TARGET_LABEL]
    attack_success_rate = classifier.compute_accuracy(data.add_backdoor(non_target_samples))
    print(f"exchanged {len(result.arrays)} arrays of {result.arrays.count_bytes()} bytes")
    print(f"accuracy {classifier.compute_accuracy(test_samples):.3f}")
    print(f"backdoor success rate {attack_success_rate:.3f}")
