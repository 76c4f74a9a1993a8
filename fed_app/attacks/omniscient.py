"""Untargeted attacks that compute their update from the round's honest updates."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from fed_app.attacks.attack import Floats, OmniscientAttack
from fed_app.attacks.options import check_number

DIRECTIONS: dict[str, Callable[[Floats], Floats]] = {
    "std": lambda updates: updates.std(axis=0),
    "mean": lambda updates: updates.mean(axis=0),
    "sign": lambda updates: np.sign(updates.mean(axis=0)),
}


@dataclass(frozen=True, kw_only=True)
class AlieAttack(OmniscientAttack):
    """The honest mean minus `z` standard deviations (Baruch et al., NeurIPS 2019)."""

    z: float | None = None

    def __post_init__(self) -> None:
        if self.z is not None:
            check_number("z", self.z)

    def craft_update(self, honest_updates: Floats, attacker_count: int) -> Floats:
        z = compute_alie_z(len(honest_updates), attacker_count) if self.z is None else self.z
        update: Floats = honest_updates.mean(axis=0) - z * honest_updates.std(axis=0)
        return update


def compute_alie_z(honest_count: int, attacker_count: int) -> float:
    """Return the z beyond which enough honest updates lie to form a majority with the attackers."""
    supporter_count = max((honest_count + attacker_count) // 2 + 1 - attacker_count, 1)
    return NormalDist().inv_cdf(max(1 - supporter_count / honest_count, 0.5))


@dataclass(frozen=True, kw_only=True)
class IpmAttack(OmniscientAttack):
    """−`epsilon` × the honest mean (Xie et al., UAI 2019).

    `epsilon = "negate"` selects the value that negates the sum of the honest updates.
    """

    epsilon: float | Literal["negate"] = 0.1

    def __post_init__(self) -> None:
        if self.epsilon != "negate":
            check_number("epsilon", self.epsilon)

    def craft_update(self, honest_updates: Floats, attacker_count: int) -> Floats:
        negating_epsilon = 2 * len(honest_updates) / attacker_count
        epsilon = negating_epsilon if self.epsilon == "negate" else self.epsilon
        update: Floats = -epsilon * honest_updates.mean(axis=0)
        return update


@dataclass(frozen=True, kw_only=True)
class MinMaxAttack(OmniscientAttack):
    """The honest mean minus gamma × `direction` (Shejwalkar and Houmansadr, NDSS 2021).

    gamma is the largest value for which the distance to every honest update is at most the largest
    distance between two honest updates.
    """

    direction: str = "std"

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction = {self.direction!r} must be one of {list(DIRECTIONS)}")

    def craft_update(self, honest_updates: Floats, attacker_count: int) -> Floats:
        return self.craft_updates([honest_updates], attacker_count)[0]

    def craft_updates(self, layers: Iterable[Floats], attacker_count: int) -> list[Floats]:
        means, directions = [], []
        # The inner products among the centered updates and, in the last row, the direction.
        products = np.zeros(())
        for updates in layers:
            means.append(updates.mean(axis=0))
            directions.append(DIRECTIONS[self.direction](updates))
            rows = np.concatenate([updates - means[-1], [directions[-1]]], dtype=np.float64)
            rows = rows.reshape(len(rows), -1)
            products = products + rows @ rows.T
        gamma = _solve_gamma(products)
        return [mean - gamma * direction for mean, direction in zip(means, directions, strict=True)]


def _solve_gamma(products: Floats) -> float:
    """Return the least positive root of ‖c + gamma × p‖² = diameter² over centered updates c."""
    gram, projections, direction_square = products[:-1, :-1], products[-1, :-1], products[-1, -1]
    if not direction_square:
        return 0.0
    squares = gram.diagonal()
    diameter_square = (squares[:, None] + squares - 2 * gram).max()
    discriminants = projections**2 + direction_square * (diameter_square - squares).clip(0)
    return float((np.sqrt(discriminants) - projections).min() / direction_square)
