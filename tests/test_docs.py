"""The docs' Python snippets run as written, with `model`, `inputs` and `labels` predefined."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord

from fed_app.server.probe import torch_probe
from fed_app.strategies import LayerAD, Updates

ROOT = Path(__file__).parents[1]


def list_snippets(*pages):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize(
    "code",
    list_snippets(
        "README.md", "docs/strategies.md", "docs/layer-ad.md", "docs/probes.md", "docs/baselines.md"
    ),
)
def test_strategy_snippet_builds_working_defense(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `Strategy.start` needs a running federation, which tests/examples covers.
    monkeypatch.setattr("flwr.serverapp.strategy.Strategy.start", lambda *_, **__: None)
    random, model = np.random.default_rng(0), torch.nn.Linear(20, 3)
    inputs, labels = random.random((40, 20), dtype="f"), np.arange(40) % 3
    names = {
        "model": model,
        "inputs": inputs,
        "labels": labels,
        "probe": torch_probe(model, inputs, labels),
        "strategy": LayerAD(),
        "evaluate": lambda *_: None,
        "grid": SimpleNamespace(),
        "initial_arrays": ArrayRecord(),
    }
    exec(code, names)
    start = [np.zeros((3, 20), "f"), np.zeros(3, "f")]
    replies = {
        str(i): [random.normal(0, 0.1, a.shape).astype("f") for a in start] for i in range(3)
    }
    verdict = names["strategy"].defense(Updates.of(replies, start))
    assert sum(record.weight for record in verdict.clients) == pytest.approx(1)


@pytest.mark.parametrize("code", list_snippets("docs/deployment.md", "docs/performance.md"))
def test_model_snippet_returns_logits(code):
    names = {}
    exec(code, names)
    *_, factory = names.values()
    assert factory((1, 28, 28), 7)(torch.zeros(2, 1, 28, 28)).shape == (2, 7)
