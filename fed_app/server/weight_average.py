"""The exponential moving average of the global models, for `ema-decay`."""

from collections.abc import Sequence

from flwr.common import NDArrays

from fed_app.strategies.layout import Layout, Role, get_working_dtype

_AVERAGED_ROLES = (Role.WEIGHT, Role.RUNNING_MEAN, Role.RUNNING_VARIANCE)


class WeightAverage:
    """Averages the models of rounds 1 to t, with weights proportional to `decay` ** (t − round).

    The initial model has no weight. BatchNorm's running statistics get the same weights, so they
    follow the averaged parameters and a variance stays positive. Other buffers, such as batch
    counters, take the latest value.
    """

    def __init__(self, decay: float, arrays: NDArrays, names: Sequence[str]) -> None:
        self._decay = decay
        self._layout = Layout(arrays, names)

    def add_model(self, average: NDArrays, arrays: NDArrays, server_round: int) -> NDArrays:
        """Return `average` with the `arrays` of `server_round` added, or [] if `decay` is 0."""
        if not self._decay:
            return []
        result = list(arrays)
        if server_round == 1:
            return result
        rate = (1 - self._decay) / (1 - self._decay**server_round)
        for index, role in enumerate(self._layout.roles):
            if role in _AVERAGED_ROLES:
                start = average[index].astype(get_working_dtype(arrays[index]), copy=False)
                values = start + rate * (arrays[index] - start)
                result[index] = self._layout.cast_array(index, values)
        return result
