import os
import sys
import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer

from perdure_protocol.errors import Unavailable
from perdure_store import SqlStore, open_store
from perdure_store.sql_queries import LARGE_BYTES

VALUES = {"large": b"L" * LARGE_BYTES, "small": b"s"}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    bucket = boto3.Session().resource("s3").create_bucket(Bucket=uuid.uuid4().hex)
    monkeypatch.setenv("PERDURE_STORE_S3", f"s3://{bucket.name}/runs")
    return bucket


async def test_large_values_go_to_the_bucket_and_leave_with_their_last_owner(bucket, store):
    await store.put("run", VALUES)
    assert [item.key.partition("-")[0] for item in bucket.objects.all()] == ["runs/large"]

    assert await store.claim("fork", VALUES) == set()
    await store.release("run")
    assert await store.get(VALUES) == VALUES
    await store.release("fork")
    assert list(bucket.objects.all()) == []


async def test_a_lost_object_counts_as_missing_so_that_it_is_put_again(bucket, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/store.db")
    await store.put("run", VALUES)
    bucket.objects.delete()
    assert await store.get(VALUES) == {"small": b"s"}
    assert await store.claim("run", VALUES) == {"large"}

    await store.put("run", VALUES)
    assert await store.get(VALUES) == VALUES


async def test_without_its_bucket_a_store_says_so_and_a_later_release_catches_up(bucket, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    await open_store(url).put("run", VALUES)
    with pytest.raises(Unavailable, match="Set PERDURE_STORE_S3"):
        await SqlStore(url).get(VALUES)
    with pytest.raises(Unavailable, match="Set PERDURE_STORE_S3"):
        await SqlStore(url).release("run")

    await open_store(url).release("run")
    assert list(bucket.objects.all()) == []


async def test_a_bucket_that_is_gone_is_named_and_nothing_is_half_written(bucket, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/store.db")
    assert bucket.name in await store.check()
    bucket.delete()
    with pytest.raises(Unavailable, match=f"{bucket.name}.*NoSuchBucket"):
        await store.put("run", VALUES)
    assert await store.get(VALUES) == {}


async def test_a_missing_client_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(Unavailable, match=r"perdure\[s3\]"):
        await SqlStore(f"sqlite:///{tmp_path}/store.db", s3="s3://bucket").owners()


async def test_an_object_that_was_replaced_leaves_with_its_owner_too(bucket, tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/store.db")
    await store.put("run", VALUES)
    await store.put("run", VALUES)
    await store.release("run")
    assert list(bucket.objects.all()) == []
