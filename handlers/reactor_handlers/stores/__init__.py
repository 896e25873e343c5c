"""Stores in SQLite and PostgreSQL, and the contract that any store must keep."""

from reactor_handlers.stores.contract import check_store
from reactor_handlers.stores.postgres import PostgresStore
from reactor_handlers.stores.sqlite import SQLiteStore

__all__ = ["PostgresStore", "SQLiteStore", "check_store"]
