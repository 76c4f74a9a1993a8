from contextlib import suppress

import pytest

from fed_app.config.settings import to_scenario
from fed_app.storage import checkpoints
from fed_app.storage.claiming import claim_run


class StopError(Exception):
    pass


@pytest.fixture(scope="session")
def start_run(tiny_settings, run_in_process):
    """A function that runs `tiny_settings` with `overrides`, to the end or to `last_round`."""

    def run_rounds(path, overrides=(), last_round=None):
        scenario = to_scenario(tiny_settings | dict(overrides))
        run_directory, commit_round = (
            claim_run(scenario, path, resume=False),
            checkpoints.commit_round,
        )

        def commit_or_stop(directory, checkpoint, *records):
            if last_round is not None and checkpoint.round > last_round:
                raise StopError
            commit_round(directory, checkpoint, *records)

        with pytest.MonkeyPatch.context() as patch, suppress(StopError):
            patch.setattr(checkpoints, "commit_round", commit_or_stop)
            run_in_process(run_directory)
        return run_directory

    return run_rounds


@pytest.fixture(scope="session")
def read_files():
    """A function that returns the contents of every file below `path`, by relative path."""
    return lambda path: {
        file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }
