"""Formats a set of rounds as ranges."""

from collections.abc import Iterable
from itertools import groupby


def format_rounds(rounds: Iterable[int]) -> str:
    """Return the ascending `rounds` as in `1-3, 7`."""
    ranges = []
    for _, group in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in group)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return ", ".join(ranges)
