"""Runs `flower-superlink` with a longer timeout for its database's write lock.

Flower waits 5 s for the lock, which concurrent uploads exceed on a busy server, and then returns
HTTP 500. Its SuperExec process exits on that status, and takes the running ServerApp with it.

Usage: `python -m fed_app.server.superlink FLOWER_SUPERLINK_ARGUMENTS`.
"""

from flwr.supercore import sql_mixin
from flwr.supercore.constant import SQLITE_PRAGMAS
from flwr.superlink.cli import flower_superlink

# Above the 30 s request timeout of Flower's clients, which retry after a timeout.
LOCK_TIMEOUT_MILLISECONDS = 60_000


def patch_lock_timeout() -> None:
    """Make Flower's new SQLite connections wait `LOCK_TIMEOUT_MILLISECONDS` for a lock."""
    pragmas = dict(SQLITE_PRAGMAS, busy_timeout=str(LOCK_TIMEOUT_MILLISECONDS))
    vars(sql_mixin).update(SQLITE_PRAGMAS=tuple(pragmas.items()))


if __name__ == "__main__":
    patch_lock_timeout()
    flower_superlink()
