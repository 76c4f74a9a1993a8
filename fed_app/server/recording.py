"""Records a simulated round's replies, for `replay.py`."""

from flwr.common import FitIns

from fed_app.server.federation import Federation, Results
from fed_app.storage.recorded_rounds import RecordedReply, RecordedRound, write_recorded_round
from fed_app.storage.run_directory import RunDirectory
from fed_app.strategies.classic.adapter import to_arrays


def record_replies(
    run_directory: RunDirectory, federation: Federation, instruction: FitIns, results: Results
) -> None:
    """Write the model of `instruction`, and `results` with the clients' roles."""
    server_round = int(instruction.config["round"])
    replies = [
        RecordedReply(
            proxy.cid,
            federation.get_role(proxy.cid, server_round),
            reply.num_examples,
            reply.metrics,
            to_arrays(reply.parameters),
        )
        for proxy, reply in results
    ]
    recorded = RecordedRound(server_round, to_arrays(instruction.parameters), replies)
    write_recorded_round(run_directory, recorded)
