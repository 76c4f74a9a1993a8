"""The typed, validated settings of a run."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fed_app.config.compatibility import find_conflicts
from fed_app.config.groups.adversarial import Adversarial
from fed_app.config.groups.attack import Attack
from fed_app.config.groups.data import Data
from fed_app.config.groups.defense import Defense
from fed_app.config.groups.fields import Count, Group, Positive
from fed_app.config.groups.model import Model
from fed_app.config.groups.train import Train
from fed_app.config.registry import is_import_path


class Scenario(Group):
    """All settings that determine a run's results."""

    task: Literal["classification", "regression"] = "classification"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    rounds: Count = 10
    clients: Annotated[int, Field(ge=1, le=10_000)] = 20
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    round_timeout: Positive = 600.0
    min_replies: Count = 2
    server_lr: Positive = 1.0
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    evaluation_interval: Count = 1
    record_rounds: bool = False
    history_megabytes: Annotated[float, Field(ge=0, le=1e9)] = 256.0
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    attack: Attack = Attack()
    adversarial: Adversarial = Adversarial()
    defense: Defense = Defense()

    @model_validator(mode="after")
    def _check_client_shares(self) -> Self:
        if sum(map(self.count_clients, [self.attack.share, self.adversarial.rate])) > self.clients:
            raise ValueError("attack.share and adversarial.rate add up to more than all clients.")
        return self

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if conflicts := list(find_conflicts(self)):
            raise ValueError("\n".join(conflicts))
        return self

    @property
    def import_paths(self) -> dict[str, str]:
        """The import paths of the custom components, by setting key."""
        names = {
            "data.name": self.data.name,
            "model.name": self.model.name,
            "attack.name": self.attack.name,
            "attack.trigger": self.attack.trigger,
            "adversarial.loss": self.adversarial.loss,
            "defense.name": self.defense.name,
        }
        return {key: name for key, name in names.items() if is_import_path(name)}

    def get_reader_options(self, *, deployed: bool = False) -> dict[str, Any]:
        """The keyword arguments of `load_dataset`."""
        options = self.data.get_reader_options(deployed=deployed)
        return options | {"task": self.task, "tokenizer": self.model.hugging_face_name}

    def is_robustness_round(self, server_round: int) -> bool:
        """Whether to measure robust accuracy: by default, always if `adversarial.rate` > 0."""
        every = self.adversarial.test_every or bool(self.adversarial.rate)
        return bool(every) and (server_round % every == 0 or server_round == self.rounds)

    def has_attackers_by(self, server_round: int) -> bool:
        """Whether `attack.share` > 0 and `server_round` is at least `attack.start`.

        Otherwise, ASR is the baseline of a model without a backdoor.
        """
        return self.attack.share > 0 and server_round >= self.attack.start

    def count_participants(self) -> int:
        """The number of clients in a round: `participation` of all, and no blocked one."""
        unblocked_count = self.clients - len(set(self.defense.blocked_clients))
        return min(self.count_clients(self.participation), max(unblocked_count, 1))

    def count_clients(self, share: float) -> int:
        """Round `share` × `clients` to the nearest integer, which is at least 1 if `share` > 0."""
        return max(int(share * self.clients + 0.5), 1) if share else 0
