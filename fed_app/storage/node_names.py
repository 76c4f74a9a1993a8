"""`names.csv`: the names that an operator has given to clients. No node can set one."""

from fed_app.config.node_ids import find_similar_id
from fed_app.errors import FedwardError
from fed_app.storage.data_record import read_data_record
from fed_app.storage.run_directory import NAMES_FILE, RunDirectory

COLUMNS = ("client", "name")
MAX_NAME_LENGTH = 80


def read_names(run_directory: RunDirectory) -> dict[str, str]:
    """Return the names by client id."""
    return {client: name for client, name in run_directory.read_table(NAMES_FILE, COLUMNS) if name}


def find_client(run_directory: RunDirectory, id_or_name: str) -> str:
    """Return the id of a client that the run's tables or scenario contain, or raise."""
    names, scenario = read_names(run_directory), run_directory.scenario
    roles = {row["client"]: row["role"] for row in run_directory.read_clients(scenario.rounds)}
    known = {*roles, *names, *scenario.defense.trusted_clients, *scenario.defense.blocked_clients}
    record = read_data_record(run_directory)
    if any(roles.values()) or (record and not record.deployed):
        known.update(map(str, range(scenario.clients)))
    clients = {name: client for client, name in names.items()} | {each: each for each in known}
    if id_or_name not in clients:
        examples = [
            repr(each) + (f" ({names[each]!r})" if each in names else "")
            for each in sorted(known, key=lambda c: (len(c), c))
        ]
        hint = f"It has {', '.join(examples[:20]) or 'none yet'}{', ...' * (len(examples) > 20)}."
        if match := find_similar_id(id_or_name, clients):
            hint = f"Did you mean {match!r}?"
        raise FedwardError(
            f"The run in {run_directory.path} has no client with the id or name {id_or_name!r}. "
            + hint
        )
    return clients[id_or_name]


def set_name(run_directory: RunDirectory, id_or_name: str, name: str) -> str:
    """Name a client, or remove its name if `name` is empty. Return the client's id."""
    run_directory.check_holds_run()
    client, name = find_client(run_directory, id_or_name), name.strip()
    if not name.isprintable() or name.isdecimal() or len(name) > MAX_NAME_LENGTH:
        raise FedwardError(
            f"A name has at most {MAX_NAME_LENGTH} printable characters, and is not a number, "
            f"which could be a client id. {name!r} is invalid."
        )
    names = read_names(run_directory)
    names.pop(client, None)
    for other_client, other_name in names.items():
        if other_name == name:
            raise FedwardError(f"Client {other_client!r} already has the name {name!r}.")
    run_directory.write_table(NAMES_FILE, COLUMNS, [*names.items(), *[(client, name)] * bool(name)])
    return client
