import pytest
import torch

from fed_app.errors import FedwardError
from fed_app.models.building import build_model

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def test_resnet18_matches_torchvision_on_large_images():
    from torchvision.models import resnet18
    from torchvision.transforms.functional import normalize

    model = build_model("resnet18", (3, 65, 65), 5, 0, {"mean": MEAN, "std": STD})
    reference, inputs = resnet18(num_classes=5), torch.rand(2, 3, 65, 65)
    assert list(model.state_dict()) == list(reference.state_dict())
    model.load_state_dict(reference.state_dict())
    expected = reference.eval()(normalize(inputs, MEAN, STD))
    torch.testing.assert_close(model.eval()(inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("options", "stem_size"), [({}, 3), ({"stem_size": 7}, 7)])
def test_resnet18_takes_width_and_stem_size(options, stem_size):
    model = build_model("resnet18", (1, 28, 28), 2, 0, {"width": 4} | options)
    assert model.conv1.weight.shape == (4, 1, stem_size, stem_size)
    assert model.fc.weight.shape == (2, 32)


@pytest.mark.parametrize(
    "options",
    [{"width": 0}, {"width": 1.5}, {"stem_size": 5}, {"mean": [0, 1]}, {"mean": "a"}, {"std": 0}],
)
def test_resnet18_rejects_invalid_option(options):
    with pytest.raises(FedwardError, match=f"model.options: {next(iter(options))} must be"):
        build_model("resnet18", (3, 8, 8), 2, 0, options)


@pytest.mark.parametrize(
    ("name", "options", "is_channels_last"),
    [
        ("resnet18", {"width": 2}, False),
        ("resnet18", {"width": 7}, False),
        ("resnet18", {"width": 16}, True),
        ("resnet", {"channels": [4, 8]}, False),
    ],
)
def test_resnet_with_narrow_shortcut_avoids_channels_last(name, options, is_channels_last):
    model = build_model(name, (3, 28, 28), 2, 0, options)
    weight = next(model.parameters())
    assert weight.is_contiguous(memory_format=torch.channels_last) == is_channels_last
    model(torch.rand(4, 3, 28, 28)).sum().backward()
    assert weight.grad.isfinite().all()
