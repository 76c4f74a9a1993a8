"""The recent verdicts of each client, from which `explain_client` answers."""

from collections import deque
from dataclasses import dataclass

from .verdict import ClientVerdict, Verdict

# Bounds the memory to about 20 MB. The last round is stored whatever its size.
MAX_STORED_VERDICTS = 20_000


@dataclass(frozen=True)
class Explanation:
    """A client's status, and its verdict in each stored round in which it replied."""

    client: str
    is_trusted: bool
    is_blocked: bool
    history: dict[int, ClientVerdict]

    @property
    def rounds_to_return(self) -> int | None:
        """The last verdict's `rounds_to_return`: 0 if trusted, and None if blocked or unknown."""
        if self.is_trusted:
            return 0
        if self.is_blocked or not self.history:
            return None
        return self.history[max(self.history)].rounds_to_return


class VerdictHistory:
    """The latest rounds that together have at most `MAX_STORED_VERDICTS` client verdicts."""

    def __init__(self) -> None:
        self._rounds: deque[tuple[int, tuple[ClientVerdict, ...]]] = deque()
        self._verdict_count = 0

    def add_verdict(self, verdict: Verdict) -> None:
        """Store the client verdicts of `verdict`, and evict the oldest rounds."""
        if not verdict.clients:
            return
        self._rounds.append((verdict.round, verdict.clients))
        self._verdict_count += len(verdict.clients)
        while self._verdict_count > MAX_STORED_VERDICTS and len(self._rounds) > 1:
            self._verdict_count -= len(self._rounds.popleft()[1])

    def find_verdicts(self, client: str) -> dict[int, ClientVerdict]:
        """Return the verdicts of `client`, by round."""
        return {
            server_round: record
            for server_round, records in self._rounds
            for record in records
            if record.client == client
        }
