import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_store import BlobStore, Keyring, open_store
from perdure_store.chunks import join, split

OLD, NEW = Keyring.generate("old"), Keyring.generate("new")
digest = Keyring.parse(OLD).digest


def noise(chars, seed=0):
    return base64.b85encode(random.Random(seed).randbytes(chars * 4 // 5)).decode()


def added_bytes(before, after):
    old, new = split(before, digest)[1], split(after, digest)[1]
    return sum(len(chunk) for address, chunk in new.items() if address not in old)


@pytest.fixture
def sqlite(tmp_path):
    store = open_store(f"sqlite:///{tmp_path / 'store.db'}")
    yield store
    store.close()


@pytest.fixture(params=[None, OLD], ids=["plain", "sealed"])
def blobs(request, sqlite):
    return BlobStore(sqlite, request.param and Keyring.parse(request.param))


texts = st.builds(
    str.__mul__, st.text(st.characters(), max_size=4), st.sampled_from([1, 300, 1000])
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: (
        st.dictionaries(texts, inner)
        | st.builds(list.__mul__, st.lists(inner, max_size=3), st.sampled_from([1, 9]))
    ),
    max_leaves=10,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(values)
def test_any_json_comes_back_as_it_was(value):
    assert repr(join(*split(value, digest))) == repr(value)


def test_lists_of_every_length_around_the_size_of_a_chunk_come_back():
    for length in range(480, 1020):
        assert join(*split([0] * length, digest)) == [0] * length


async def test_awkward_values_survive_each_database(store):
    blobs = BlobStore(store, None)
    address = await blobs.pack("run", noise(2000))
    value = {
        "z": [float("nan"), float("inf"), -0.0, 10**30, True, None, {}, [], ""],
        "like a hole": [f"\x00{address}", {"$ref": address}, f"\x00{address}" * 100],
        "surrogates": ["\ud800", "\ud83d\ude00", "\udfff😀" * 150_000],
        noise(3000): {str(number): number for number in range(2000, 0, -1)},
    }
    assert repr(await blobs.unpack(await blobs.pack("run", value))) == repr(value)


def test_keys_and_tuples_are_written_as_json_writes_them():
    value = {1: (2, 3), None: 1.5, False: "x"}
    assert join(*split(value, digest)) == json.loads(json.dumps(value))


@pytest.mark.parametrize("value", [{"a": b"bytes"}, {(1, 2): 3}])
async def test_what_is_not_json_is_refused(sqlite, value):
    with pytest.raises(InvalidValue, match="Only JSON"):
        await BlobStore(sqlite, None).pack("run", value)


def test_a_long_string_is_shared_wherever_it_stands():
    text = noise(1024)
    assert added_bytes(text, {"events": [{"patch": ["append", {text: text}]}]}) < 200


def test_a_collection_that_changed_shares_the_rest_of_its_chunks():
    items = [{"n": number, "note": f"item {number}"} for number in range(20_000)]
    entries = {item["note"]: item["n"] for item in items}
    assert added_bytes(items, [*items, "last"]) < 25_000
    assert added_bytes(items, items[3:]) < 25_000
    assert added_bytes(items, [*items[:9000], "middle", *items[9000:]]) < 25_000
    assert added_bytes(entries, entries | {"item 9000": None}) < 25_000


def test_a_text_that_grew_shares_its_beginning():
    text = noise(2_000_000)
    assert added_bytes(text, text + "more") < 300_000


async def test_patches_snapshots_and_the_archive_cost_one_copy(blobs, tmp_path):
    messages = [{"role": "user", "content": noise(20_000, seed)} for seed in range(100)]
    patches = [[{"append": ["messages"], "items": [message]}] for message in messages]
    for step, patch in enumerate(patches, start=1):
        await blobs.pack("run", patch)
        if step % 10 == 0:
            await blobs.pack("run", {"messages": messages[:step]})
    await blobs.pack("run", [{"step": step, "patch": patch} for step, patch in enumerate(patches)])

    blobs.store.close()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.10 * 100 * 20_000


async def test_a_state_of_40_mb_with_a_string_of_5_mb_comes_back(sqlite):
    blobs = BlobStore(sqlite, Keyring.parse(OLD))
    page = noise(100) * 200
    state = {"result": noise(5_000_000), "pages": [f"{n}{page}" for n in range(1750)]}
    assert await blobs.unpack(await blobs.pack("run", state)) == state


async def test_a_fork_keeps_what_its_parent_released(blobs):
    value = [noise(2000), noise(2000, seed=1)]
    address = await blobs.pack("parent", value)
    assert await blobs.pack("fork", value) == address
    await blobs.store.release("parent")
    assert await blobs.unpack(address) == value


async def test_a_missing_value_is_reported_and_packing_it_again_heals_it(blobs):
    value = [noise(2000)]
    address = await blobs.pack("run", value)
    root = await blobs.store.get([address])
    await blobs.store.release("run")
    await blobs.store.put("run", root)
    with pytest.raises(Unavailable, match=r"has no value.*PERDURE_STORE"):
        await blobs.unpack(address)

    await BlobStore(blobs.store, blobs.keys).pack("run", value)
    assert await blobs.unpack(address) == value


@pytest.mark.parametrize("damage", ["emptied", "cut short", "flipped", "swapped"])
async def test_a_corrupt_value_is_reported_and_packing_it_again_heals_it(blobs, damage):
    address, other = await blobs.pack("run", "mine"), await blobs.pack("run", "other")
    stored = await blobs.store.get([address, other])
    damaged = {
        "emptied": b"",
        "cut short": stored[address][:6],
        "flipped": stored[address][:-1] + bytes([stored[address][-1] ^ 1]),
        "swapped": stored[other],
    }
    await blobs.store.put("run", {address: damaged[damage]})
    with pytest.raises(Unavailable, match="corrupt"):
        await blobs.unpack(address)

    await blobs.pack("run", "mine")
    assert await blobs.unpack(address) == "mine"


async def test_a_newer_format_asks_for_an_upgrade(sqlite):
    await sqlite.put("run", {"address": b"\x02\x00"})
    with pytest.raises(Unavailable, match=r"format 2.*Upgrade"):
        await BlobStore(sqlite, None).unpack("address")


async def test_values_stay_readable_as_keys_are_added_and_rotated(sqlite):
    value = {"canary": noise(2000)}
    stores = [
        BlobStore(sqlite, keys and Keyring.parse(keys)) for keys in (None, OLD, f"{NEW},{OLD}")
    ]
    addresses = [await blobs.pack("run", value) for blobs in stores]

    assert len(set(addresses)) == 3
    assert [await stores[-1].unpack(address) for address in addresses] == [value] * 3
    with pytest.raises(Unavailable, match="Set PERDURE_KEYS"):
        await stores[0].unpack(addresses[1])
    with pytest.raises(Unavailable, match="key 'new'"):
        await stores[1].unpack(addresses[2])


async def test_the_first_format_stays_readable(sqlite):
    address = "a0e3d645e67019cae284f592bb65fcd44808a90c"
    stored = bytes.fromhex(
        "010101016bcb184b3a90d6e3e32208916b12af2406709bb4"
        "cb668321bb8339076887ed435be2f4c3ec689c914a3ababd"
    )
    await sqlite.put("run", {address: stored})
    assert await BlobStore(sqlite, Keyring({"k": bytes(32)})).unpack(address) == {"a": 1}
