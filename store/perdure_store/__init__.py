"""The store, for data that does not belong in a history. Importing it loads no database code."""

import os

from perdure_store.blob_store import BlobStore
from perdure_store.interface import Store
from perdure_store.keys import Keyring
from perdure_store.sql import SqlStore, open_store

__all__ = ["BlobStore", "Keyring", "SqlStore", "Store", "open_blob_store", "open_store"]


def open_blob_store(store: Store | str | None, keys: Keyring | None) -> BlobStore | None:
    store = store or os.environ.get("PERDURE_STORE") or None
    if store is None:
        return None
    return BlobStore(open_store(store) if isinstance(store, str) else store, keys)
