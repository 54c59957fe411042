from datetime import UTC, datetime

from perdure import Unavailable


class DictStore:
    """A `perdure.Store` as a user would write one from the protocol, with a switch."""

    def __init__(self):
        self.values, self.claims, self.touched, self.kept, self.feeds = {}, {}, {}, {}, {}
        self.down = False

    def _reach(self, owner=None):
        if self.down:
            raise Unavailable("The test's store is switched off.")
        if owner is not None:
            self.touched[owner] = datetime.now(UTC)

    async def claim(self, owner, addresses):
        self._reach(owner)
        self.claims.setdefault(owner, set()).update(set(addresses) & self.values.keys())
        return set(addresses) - self.values.keys()

    async def put(self, owner, values):
        self._reach(owner)
        self.values |= values
        self.claims.setdefault(owner, set()).update(values)

    async def get(self, addresses):
        self._reach()
        return {address: self.values[address] for address in addresses if address in self.values}

    async def owners(self):
        self._reach()
        return dict(self.touched)

    async def release(self, owner, unless_after=None):
        self._reach()
        if unless_after and self.touched.get(owner, unless_after) > unless_after:
            return False
        for address in self.claims.pop(owner, set()).difference(*self.claims.values()):
            self.values.pop(address, None)
        self.touched.pop(owner, None)
        self.feeds.pop(owner, None)
        return True

    async def put_record(self, key, data, expires=None):
        self._reach()
        self.kept[key] = data, expires

    def _unexpired(self):
        now = datetime.now(UTC)
        return {key: kept for key, kept in self.kept.items() if not kept[1] or kept[1] > now}

    async def records(self, prefix):
        self._reach()
        found = sorted(self._unexpired().items())
        return {key: data for key, (data, _) in found if key.startswith(prefix)}

    async def delete_records(self, keys):
        self._reach()
        self.kept = {key: kept for key, kept in self._unexpired().items() if key not in keys}

    async def append(self, owner, entries):
        self._reach(owner)
        self.feeds.setdefault(owner, []).extend(entries)

    async def feed(self, owner, after=0, limit=1000):
        self._reach()
        return self.feeds.get(owner, [])[after : after + limit]
