"""Opens the store that the arguments or the environment name."""

import os

from perdure_activities.store import open_store
from perdure_activities.store.keys import Keyring
from perdure_activities.store.protocol import Store
from perdure_activities.store.vault import Vault


def open_vault(store: Store | str | None, keys: Keyring | None) -> Vault | None:
    store = store or os.environ.get("PERDURE_STORE") or None
    if store is None:
        return None
    return Vault(open_store(store) if isinstance(store, str) else store, keys)
