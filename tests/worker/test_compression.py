import pytest
from temporalio.service import GrpcCompression

from perdure_workflows.temporal.connection import compression_for


async def test_a_client_does_not_compress_over_loopback(client):
    assert client.temporal.service_client.config.grpc_compression == GrpcCompression.NONE


@pytest.mark.parametrize(
    ("address", "compressed"),
    [
        ("localhost:7233", False),
        ("[::1]:7233", False),
        ("temporal:7233", True),
        ("localhost.example:7233", True),
    ],
)
def test_only_another_host_is_worth_compressing_for(address, compressed):
    assert (compression_for(address) == GrpcCompression.GZIP) is compressed
