"""Keeps JSON in a store, so that what several values have in common is stored once."""

from perdure_activities.store.keys import Keyring
from perdure_activities.store.protocol import Store
from perdure_strategies.records import Json


class Vault:
    def __init__(self, store: Store, keys: Keyring | None) -> None:
        self.store = store
        self.keys = keys

    async def pack(self, owner: str, value: Json) -> str:
        """Stores a value until `owner` is released, and returns its address."""
        raise NotImplementedError

    async def unpack(self, address: str) -> Json:
        """The value at an address, checked against it."""
        raise NotImplementedError
