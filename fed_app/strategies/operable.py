"""The methods with which an operator inspects and overrules a strategy between rounds."""

from collections.abc import Callable, Iterable
from logging import WARNING
from typing import get_args

from flwr.common import log

from .defense import Defense
from .detectors import Detector
from .explanation import Explanation, VerdictHistory
from .verdict import Mode

BLOCKED = "blocked"


class Operable:
    """A base class of `Defended`. Each change applies from the next aggregation on."""

    defense: Defense

    def _initialize_controls(self, mode: Mode | None, blocked_clients: Iterable[str | int]) -> None:
        if isinstance(blocked_clients, str):
            raise TypeError("blocked_clients is a collection of client ids, not one string")
        self._verdict_history = VerdictHistory()
        self._unseen_clients = set(self._get_trusted_clients())
        self._withheld_count = 0
        self.set_mode(self.defense.mode if mode is None else mode)
        for client in blocked_clients:
            self.block_client(client)

    def set_mode(self, mode: Mode) -> None:
        """Apply the defense's decisions ("enforce"), or only record them ("monitor")."""
        if mode not in get_args(Mode):
            raise ValueError(f'mode must be "enforce" or "monitor", not {mode!r}')
        detector = self.defense.detector
        if mode == "monitor" and detector and detector.changes_model():
            raise ValueError(
                f"{type(detector).__name__} changes the global model before each round, "
                'so it does not support mode="monitor"'
            )
        self.defense.mode = mode

    def trust_client(self, client: str | int) -> None:
        """Add `client` to `trusted_clients`, and delete the evidence against it."""
        if (client := str(client)) in self.defense.blocked_clients:
            raise ValueError(_describe_conflict(client))
        self._get_trusting_detector().trust_client(client)
        self._expect_client(client)

    def untrust_client(self, client: str | int) -> None:
        """Remove `client` from `trusted_clients`. Its evidence starts at 0."""
        detector = self._get_trusting_detector()
        if (client := str(client)) not in self._get_trusted_clients():
            raise ValueError(f"client {client!r} is not trusted")
        detector.untrust_client(client)
        self._unseen_clients.discard(client)

    def block_client(self, client: str | int) -> None:
        """Send `client` no instruction and ignore its replies, in both modes."""
        if (client := str(client)) in self._get_trusted_clients():
            raise ValueError(_describe_conflict(client))
        self.defense.blocked_clients |= {client}
        self._expect_client(client)

    def unblock_client(self, client: str | int) -> None:
        """Undo `block_client`. The detector keeps its evidence against `client`."""
        if (client := str(client)) not in self.defense.blocked_clients:
            raise ValueError(f"client {client!r} is not blocked")
        self.defense.blocked_clients -= {client}
        self._unseen_clients.discard(client)

    def explain_client(self, client: str | int) -> Explanation:
        """Return the status and the recent verdicts of `client`. Raise if it has neither."""
        client = str(client)
        explanation = Explanation(
            client,
            is_trusted=client in self._get_trusted_clients(),
            is_blocked=client in self.defense.blocked_clients,
            history=self._verdict_history.find_verdicts(client),
        )
        if not (explanation.history or explanation.is_trusted or explanation.is_blocked):
            raise ValueError(f"client {client!r} has no verdict in the stored rounds")
        return explanation

    def confirm_client_ids(self, clients: Iterable[str | int]) -> None:
        """Suppress the warning about trusted or blocked `clients` that are not sampled."""
        self._unseen_clients.difference_update(map(str, clients))

    def _get_trusted_clients(self) -> frozenset[str]:
        detector = self.defense.detector
        return detector.trusted_clients if detector and detector.supports_trust else frozenset()

    def _get_trusting_detector(self) -> Detector:
        if not ((detector := self.defense.detector) and detector.supports_trust):
            raise TypeError(
                f"{type(self).__name__} has no trusted clients: they need LayerADDetector, or "
                "a detector with supports_trust = True"
            )
        return detector

    def _expect_client(self, client: str) -> None:
        if not self._verdict_history.find_verdicts(client):
            self._unseen_clients.add(client)

    def _warn_of_unseen_clients(self, replied_clients: Iterable[str]) -> None:
        self.confirm_client_ids(replied_clients)
        if self._unseen_clients:
            log(
                WARNING,
                "These trusted or blocked ids match no client that was sampled so far: %s",
                sorted(self._unseen_clients),
            )
            self._unseen_clients.clear()

    def _withhold_instructions[Instruction](
        self, instructions: Iterable[Instruction], get_client: Callable[[Instruction], object]
    ) -> list[Instruction]:
        """Return the `instructions` that are not addressed to a blocked client."""
        sampled = kept = list(instructions)
        if blocked := self.defense.blocked_clients:
            self.confirm_client_ids(str(get_client(each)) for each in sampled)
            kept = [each for each in sampled if str(get_client(each)) not in blocked]
        self._withheld_count = len(sampled) - len(kept)
        return kept


def _describe_conflict(client: str) -> str:
    return f"client {client!r} cannot be both trusted and blocked"
