import pytest
import torch
from torch import nn
from torch.nn import functional

from fed_app.config.settings import to_scenario
from fed_app.evaluation.backdoor import BackdoorTest

LABELS = torch.arange(10).repeat(4)
# Each image has the constant value label / 20, which is below the trigger's value of 1.
INPUTS = (LABELS / 20).view(-1, 1, 1, 1).expand(-1, 1, 28, 28).contiguous()


class Classifier(nn.Module):
    """Predicts the true label, or `target` for triggered images of the `source_classes`."""

    def __init__(self, source_classes=(), target=8):
        super().__init__()
        self.source_classes = nn.Parameter(torch.tensor(source_classes), requires_grad=False)
        self.target = target

    def forward(self, inputs):
        pixels = inputs.flatten(1)
        labels = (pixels.amin(1) * 20).round().long()
        is_triggered = (pixels.amax(1) == 1) & torch.isin(labels, self.source_classes)
        return functional.one_hot(labels.masked_fill(is_triggered, self.target), 10).float()


def compute_success_rate(model, settings):
    return BackdoorTest(to_scenario(settings), INPUTS, LABELS, 10).compute_success_rate(model)


@pytest.mark.parametrize("trigger", ["fixed", "moving", "distributed"])
@pytest.mark.parametrize(("source_classes", "rate"), [((), 0), ((0, 1, 2), 1 / 3), (range(10), 1)])
def test_success_rate_excludes_target_class_samples(trigger, source_classes, rate):
    assert compute_success_rate(
        Classifier(source_classes), {"attack.trigger": trigger}
    ) == pytest.approx(rate)


def test_success_rate_ignores_other_wrong_classes():
    assert compute_success_rate(Classifier(range(10), target=9), {}) == 0


def test_success_rate_is_maximum_over_groups():
    assert compute_success_rate(Classifier(range(10), target=9), {"attack.groups": 2}) == 1


@pytest.mark.parametrize(("source", "rate"), [(1, 1), (3, 0)])
def test_one_to_one_success_rate_counts_only_source_class(source, rate):
    settings = {"attack.label-mapping": "one-to-one", "attack.source": source}
    assert compute_success_rate(Classifier((0, 1, 2)), settings) == rate


def test_all_to_all_success_rate_counts_only_next_class():
    settings = {"attack.label-mapping": "all-to-all"}
    assert compute_success_rate(Classifier(range(10), target=0), settings) == pytest.approx(0.1)


def compute_metrics(model, settings, count=None):
    test = BackdoorTest(to_scenario(settings), INPUTS[:count], LABELS[:count], 10)
    return test.compute_metrics(model)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Classifier(), 0),
        (Classifier((0, 1, 2)), 0.3),
        (Classifier(range(10)), 0.9),
        (Classifier(range(10), target=9), -0.1),
    ],
)
def test_net_asr_subtracts_target_class_share(model, expected):
    assert compute_metrics(model, {"attack.trigger": "moving"})["net_asr"] == expected


def test_net_asr_equals_asr_without_target_class_samples():
    assert compute_metrics(Classifier((0, 1)), {}, count=8) == {"asr": 0.25, "net_asr": 0.25}


@pytest.mark.parametrize("mapping", ["one-to-one", "all-to-all"])
def test_net_asr_needs_all_to_one_mapping(mapping):
    assert list(compute_metrics(Classifier(), {"attack.label-mapping": mapping})) == ["asr"]
