"""Where Perdure keeps what does not belong in a history. Importing it loads no database code."""

from perdure_activities.store.keys import Keyring
from perdure_activities.store.protocol import Store
from perdure_activities.store.sql import SqlStore, open_store
from perdure_activities.store.vault import Vault

__all__ = ["Keyring", "SqlStore", "Store", "Vault", "open_store"]
