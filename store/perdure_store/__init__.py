"""Where Perdure keeps what does not belong in a history. Importing it loads no database code."""

import os

from perdure_store.blob_store import Vault
from perdure_store.interface import Store
from perdure_store.keys import Keyring
from perdure_store.sql import SqlStore, open_store

__all__ = ["Keyring", "SqlStore", "Store", "Vault", "open_store"]


def open_vault(store: Store | str | None, keys: Keyring | None) -> Vault | None:
    store = store or os.environ.get("PERDURE_STORE") or None
    if store is None:
        return None
    return Vault(open_store(store) if isinstance(store, str) else store, keys)
