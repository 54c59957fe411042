"""What the client, each handle on a run and the reports on versions all work through."""

from collections.abc import Callable
from dataclasses import dataclass

from temporalio.client import Client

from perdure.client.reading import Reader
from perdure_activities.store.keys import Keyring
from perdure_activities.store.vault import Vault
from perdure_worker.journal import now_ms


@dataclass
class Connection:
    """Temporal, with the store and the keys that go with it."""

    temporal: Client
    vault: Vault | None
    keys: Keyring | None
    clock: Callable[[], int] = now_ms

    def reader(self, run_id: str) -> Reader:
        return Reader(self.temporal, self.vault, run_id, self.clock)
