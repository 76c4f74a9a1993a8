import pandas as pd
import pytest
import torch

from fed_app.config.components import DEFENSES


# SFAT needs continuous inputs.
@pytest.mark.parametrize("defense", [name for name in DEFENSES if name != "sfat"])
def test_defense_runs_on_lora_adapters(run_workload, tiny_bert, tmp_path, defense_settings):
    labels = ["good", "bad"] * 50
    texts = [f"the film {index} was {label}" for index, label in enumerate(labels)]
    pd.DataFrame({"text": texts, "label": labels}).to_csv(tmp_path / "texts.csv", index=False)
    data = {"data.name": "text", "data.path": str(tmp_path / "texts.csv"), "data.shape": "12"}
    model = {"model.name": f"hf:{tiny_bert}", "model.lora-rank": 2, "train.batch-size": 4}
    attack = {"attack.trigger": "word", "attack.target": 1}
    summary = run_workload(data | model | attack | defense_settings)
    assert 0 <= summary["asr"] <= 1
    names = torch.load(tmp_path / "run/model.pt")
    assert all("lora_" in name or "classifier" in name for name in names)
