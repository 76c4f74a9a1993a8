import threading
from contextvars import copy_context

import pytest
import torch
from torch import nn

from fed_app.models.building import build_model
from fed_app.tasks.task import EVALUATION_THREAD_COUNT, compute_outputs


def compute_with_threads(model, inputs, thread_count):
    thread_ids = set()
    context = copy_context()
    context.run(EVALUATION_THREAD_COUNT.set, thread_count)
    with model.register_forward_hook(lambda *_: thread_ids.add(threading.get_ident())):
        return context.run(compute_outputs, model, inputs), thread_ids


@pytest.mark.parametrize("name", ["lenet", "mlp"])
def test_compute_outputs_gives_same_bits_on_several_threads(name):
    model, inputs = build_model(name, (1, 28, 28), 10, seed=0), torch.rand(700, 1, 28, 28)
    outputs, thread_ids = compute_with_threads(model, inputs, 3)
    assert threading.get_ident() not in thread_ids
    assert not outputs.requires_grad
    assert torch.equal(outputs, compute_outputs(model, inputs))


def test_compute_outputs_runs_custom_model_on_calling_thread():
    _, thread_ids = compute_with_threads(nn.Linear(2, 2), torch.rand(700, 2), 3)
    assert thread_ids == {threading.get_ident()}
