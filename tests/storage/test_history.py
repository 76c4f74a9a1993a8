"""Past rounds stay within their budget, and hold no client's updates."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_app.storage.checkpoints import Checkpoint, read_checkpoint
from fed_app.storage.history import keep_round, list_past_rounds, select_rounds
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies import Detection, Detector


class NormMemoryDetector(Detector):
    norms = np.zeros(0)

    def detect(self, updates):
        self.norms = updates.norms()
        return Detection(np.ones(len(updates)))

    def state_dict(self):
        return {"norms": self.norms}

    def load_state_dict(self, state):
        self.norms = state["norms"]

    def finish(self):
        self.norms = np.zeros(0)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(0, 300))
def test_selection_fits_budget_and_keeps_latest_round(sizes, max_bytes):
    rounds = select_rounds(dict(enumerate(sizes, 1)), max_bytes)
    assert sum(sizes[number - 1] for number in rounds) <= max_bytes
    assert (len(sizes) in rounds) == (sizes[-1] <= max_bytes)


def test_thinned_rounds_are_dense_at_end_and_cover_run():
    rounds = []
    for number in range(1, 1001):
        rounds = select_rounds(dict.fromkeys([*rounds, number], 1), 20)
    gaps = [following - previous for previous, following in pairwise([0, *rounds])]
    assert len(rounds) == 20
    assert max(gaps[-3:]) < 1000 / 20 / 2
    assert max(gaps) < 1000 / 20 * 3


def test_files_stay_within_budget(tmp_path):
    run_directory, model = RunDirectory(tmp_path), {"weight": np.zeros(1000)}
    for number, max_bytes in enumerate([30_000] * 6 + [20_000, 8_100], 1):
        keep_round(run_directory, Checkpoint(number, model, {}, {}, lengths=(0, 0)), max_bytes)
        sizes = [path.stat().st_size for path in list_past_rounds(run_directory).values()]
        assert len(sizes) == min(number, max_bytes // 9_000)
        assert sum(sizes) <= max_bytes


@pytest.mark.parametrize(
    ("name", "options"), [("layer-ad", ""), ("foolsgold", "output_layer = false")]
)
def test_past_rounds_hold_no_updates(start_run, tmp_path, name, options):
    overrides = {"defense.name": name, "defense.options": options, "defense.anchor-samples": 0}
    run = start_run(tmp_path, overrides, last_round=2)
    past, latest = map(read_checkpoint, [list_past_rounds(run)[2], tmp_path / "checkpoint.npz"])
    model_size = sum(array.size for array in past.model.values())
    assert max(array.size for array in past.defense.values()) < model_size
    assert max(array.size for array in latest.defense.values()) > model_size


def test_custom_finish_applies_to_past_rounds(start_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fed_app.strategies.NormMemoryDetector", NormMemoryDetector, raising=False)
    run = start_run(tmp_path, {"defense.name": "fed_app.strategies:NormMemoryDetector"})
    states = [read_checkpoint(path).defense for path in list_past_rounds(run).values()]
    assert [state["detector.norms"].size for state in states] == [0, 0, 0]
