"""The interface between the round loop and a simulated or deployed federation."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from flwr.common import FitIns, FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from fed_app.datasets.dataset import Split
from fed_app.storage.data_record import DataRecord

Results = list[tuple[ClientProxy, FitRes]]


class PendingRound(Protocol):
    """A round whose instructions have been sent."""

    def __call__(self) -> tuple[Results, Mapping[str, str]]:
        """Block until the round ends; return the replies, and the failure reasons by client id."""


class ServerData(Protocol):
    """The part of a `Federation` from which a defense is built."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def anchor(self) -> Split: ...

    @property
    def secret(self) -> bytes: ...

    def get_role(self, client: str, server_round: int) -> str | None: ...


class Federation(Protocol):
    """The nodes, and the server's anchor and test splits. Either split may be empty."""

    simulated: bool
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    anchor: Split
    test: Split
    data_record: DataRecord
    secret: bytes  # Seeds a deployed server's random sampling. Empty in a simulation.

    def sample_participants(self, server_round: int) -> Sequence[ClientProxy]:
        """The nodes to train in a round, none of them blocked. Ids are stable across rounds."""

    def has_seen_node(self, node: str) -> bool:
        """Whether the id `node` has connected to this run."""

    def send_instructions(self, instructions: Sequence[tuple[ClientProxy, FitIns]]) -> PendingRound:
        """Start a round of training."""

    def evaluate_on_clients(
        self, server_round: int, parameters: Parameters, clients: Sequence[str]
    ) -> Mapping[str, float | None]:
        """The aggregated test metrics of `clients`. Empty if the server has a test set."""

    def get_role(self, client: str, server_round: int) -> str | None:
        """The client's true role in a simulation, else None. For the `oracle` defense only."""
