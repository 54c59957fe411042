"""Stores long-term memory: one record per fact, under its subject, its topic and its digest."""

from datetime import UTC, datetime, timedelta

from perdure_protocol import stored_names
from perdure_protocol.records import Json, digest, seconds
from perdure_protocol.store_records import Edit, Fact, StoredFact, Topic
from perdure_store.blob_store import BlobStore
from perdure_store.record_store import Item, RecordStore


class Facts:
    def __init__(self, blobs: BlobStore) -> None:
        self.records = RecordStore(blobs, stored_names.FACTS)

    async def read(self, topic: Topic, strategy: str) -> list[Json]:
        """Oldest first."""
        found = _sorted(await self.records.find(*_path(topic, strategy)))
        return [fact.value for fact in _distinct(found)]

    async def write(self, topic: Topic, strategy: str, edit: Edit, run: str, visit: str) -> None:
        """Applies an edit. A retry replaces what its visit wrote before, even other facts."""
        path, now = _path(topic, strategy), datetime.now(UTC)
        found = _sorted(await self.records.find(*path))
        origins = {stored.fact.id: stored.origin for _, stored in found}
        expires = now + timedelta(seconds=seconds(edit.expires)) if edit.expires else None
        ids, keys = set(), set()
        for index, value in enumerate(edit.added.values()):
            fact = Fact(
                id=digest(path, value),
                concept=topic.concept,
                subject=topic.subject,
                scope=topic.scope,
                strategy=strategy if topic.scope == "strategy" else None,
                value=value,
                run=run,
                at=now + timedelta(microseconds=index),
                expires_at=expires,
            )
            body = StoredFact(fact=fact, origin=origins.get(fact.id, visit)).model_dump(mode="json")
            keys.add(await self.records.put([*path, fact.id], body, expires))
            ids.add(fact.id)
        remaining = [
            item.key
            for item, stored in found
            if not (
                stored.fact.id in ids or stored.origin == visit or edit.drops(stored.fact.value)
            )
        ]
        keys.update(remaining[::-1][: edit.keep - len(ids)])
        await self.records.remove(item for item, _ in found if item.key not in keys)

    async def listed(self, subject: str | None, concept: str | None) -> list[Fact]:
        return _distinct(await self._matching(subject, concept, None))

    async def forget(self, subject: str | None, concept: str | None, id: str | None) -> int:
        found = await self._matching(subject, concept, id)
        await self.records.remove(item for item, _ in found)
        return len(_distinct(found))

    async def forget_from(self, subject: str, visit: str) -> None:
        """Forgets the facts that one visit was the first to write."""
        found = await self._matching(subject, None, None)
        await self.records.remove(item for item, stored in found if stored.origin == visit)

    async def _matching(
        self, subject: str | None, concept: str | None, id: str | None
    ) -> list[tuple[Item, StoredFact]]:
        found = _sorted(
            await (self.records.find() if subject is None else self.records.find(subject))
        )
        return [
            (item, stored)
            for item, stored in found
            if concept in (None, stored.fact.concept) and id in (None, stored.fact.id)
        ]


def _path(topic: Topic, strategy: str) -> list[Json]:
    owner = strategy if topic.scope == "strategy" else None
    return [topic.subject, [topic.scope, owner, topic.concept]]


def _sorted(items: list[Item]) -> list[tuple[Item, StoredFact]]:
    found = [(item, StoredFact.model_validate(item.value)) for item in items]
    return sorted(found, key=lambda pair: pair[1].fact.at)


def _distinct(found: list[tuple[Item, StoredFact]]) -> list[Fact]:
    newest = {stored.fact.id: stored.fact for _, stored in found}
    return sorted(newest.values(), key=lambda fact: fact.at)
