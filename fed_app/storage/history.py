"""`history/`: the checkpoints of past rounds, thinned to stay within `history-megabytes`."""

import io
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fed_app.storage.checkpoints import Arrays, Checkpoint, read_checkpoint, write_checkpoint
from fed_app.storage.file_writing import write_atomically
from fed_app.storage.run_directory import HISTORY_DIRECTORY, RunDirectory

# Bounds the time to list and thin the history of a small model.
MAX_KEPT_ROUNDS = 256
_FILE_PATTERN = re.compile(r"round-([1-9][0-9]*)\.npz")


def list_past_rounds(run_directory: RunDirectory) -> dict[int, Path]:
    """Return the file of each kept round, in ascending order of rounds."""
    paths = (run_directory.path / HISTORY_DIRECTORY).glob("round-*.npz")
    matches = ((_FILE_PATTERN.fullmatch(path.name), path) for path in paths)
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def keep_round(run_directory: RunDirectory, checkpoint: Checkpoint, max_bytes: int) -> None:
    """Add `checkpoint`, without its secret. The files never total more than `max_bytes`."""
    directory, paths = run_directory.path / HISTORY_DIRECTORY, list_past_rounds(run_directory)
    for partial_path in directory.glob("round-*.npz.partial"):
        partial_path.unlink()
    sizes = {number: path.stat().st_size for number, path in paths.items()}
    contents = io.BytesIO()
    if sum(array.nbytes for array in checkpoint.model.values()) <= max_bytes:
        write_checkpoint(contents, replace(checkpoint, graph={}, secret=b""))
    if is_kept := 0 < contents.tell() <= max_bytes:
        sizes[checkpoint.round] = contents.tell()
    for number in paths.keys() - select_rounds(sizes, max_bytes):
        paths[number].unlink()
    if is_kept:
        directory.mkdir(exist_ok=True)
        with write_atomically(directory / f"round-{checkpoint.round}.npz", private=True) as file:
            file.write(contents.getbuffer())


def select_rounds(sizes: Mapping[int, int], max_bytes: int) -> list[int]:
    """Return the rounds to keep, given their `sizes` in bytes.

    Each step drops the round that leaves the smallest gap relative to the square root of its age.
    So recent rounds are dense, and old ones still cover the whole run.
    """
    rounds = sorted(sizes)
    while len(rounds) > MAX_KEPT_ROUNDS or sum(map(sizes.__getitem__, rounds)) > max_bytes:
        # Round 0 needs no file, and the latest round is dropped last.
        costs = {
            number: (following - previous) / (rounds[-1] - number) ** 0.5
            for previous, number, following in zip([0, *rounds], rounds, rounds[1:], strict=False)
        }
        rounds.remove(min(costs, key=costs.__getitem__, default=rounds[0]))
    return rounds


def rewrite_defense_states(
    run_directory: RunDirectory, convert_state: Callable[[Arrays], Arrays]
) -> None:
    """Replace the defense's state in each kept round by the result of `convert_state`."""
    for path in list_past_rounds(run_directory).values():
        checkpoint = read_checkpoint(path)
        with write_atomically(path, private=True) as file:
            write_checkpoint(file, replace(checkpoint, defense=convert_state(checkpoint.defense)))
