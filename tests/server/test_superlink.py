"""Tests for the SuperLink's lock timeout, on Flower's own database class."""

from flwr.supercore import sql_mixin
from flwr.supercore.object_store.sql_object_store import SqlObjectStore

from fed_app.server import superlink


def test_patch_changes_only_lock_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(sql_mixin, "SQLITE_PRAGMAS", sql_mixin.SQLITE_PRAGMAS)
    superlink.patch_lock_timeout()
    store = SqlObjectStore(str(tmp_path / "state.db"))
    sql_mixin.SqlMixin.initialize(store)
    assert store.query("PRAGMA busy_timeout") == [{"timeout": superlink.LOCK_TIMEOUT_MILLISECONDS}]
    assert store.query("PRAGMA journal_mode") == [{"journal_mode": "wal"}]
