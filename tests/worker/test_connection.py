import socket

import pytest

from perdure_protocol.errors import Unavailable
from perdure_workflows.temporal import connection
from perdure_workflows.temporal.connection import configured_address, connect_temporal
from perdure_workflows.temporal.ports import HOST


async def test_the_environment_names_the_server_and_an_argument_overrides_it(temporal, monkeypatch):
    assert configured_address() is None
    with pytest.raises(Unavailable, match="Set TEMPORAL_ADDRESS"):
        await connect_temporal(keys=None)

    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal.address)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "absent")
    assert configured_address() == temporal.address
    with pytest.raises(Unavailable, match=r"no namespace 'absent'.*namespace create"):
        await connect_temporal(keys=None)
    assert (await connect_temporal(namespace="default", keys=None)).namespace == "default"


async def test_a_profile_names_the_server_and_its_api_key(temporal, tmp_path, monkeypatch):
    file = tmp_path / "temporal.toml"
    file.write_text(
        f'[profile.staging]\naddress = "{temporal.address}"\napi_key = "key"\ntls.disabled = true'
    )
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(file))

    assert (configured_address(), configured_address("staging")) == (None, temporal.address)
    assert (await connect_temporal(profile="staging", keys=None)).api_key == "key"
    with pytest.raises(Unavailable, match=r"'typo' not found.*TEMPORAL_PROFILE"):
        configured_address("typo")


async def test_a_closed_port_gives_a_short_cause():
    with socket.socket() as ours:  # Bound and not listening, so that nothing else can answer.
        ours.bind((HOST, 0))
        address = f"{HOST}:{ours.getsockname()[1]}"
        with pytest.raises(Unavailable, match=rf"at {address}: Connection refused\. Start that"):
            await connect_temporal(address=address, keys=None)


async def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_S", 0.2)
    with socket.create_server((HOST, 0)) as silent, pytest.raises(Unavailable, match="no answer"):
        await connect_temporal(address=f"{HOST}:{silent.getsockname()[1]}", keys=None)


async def test_faults_of_tls_point_at_its_settings(temporal, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_TLS", "true")
    with pytest.raises(Unavailable, match="TLS settings"):
        await connect_temporal(address=temporal.address, keys=None)

    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "absent.pem"))
    with pytest.raises(Unavailable, match=r"absent\.pem"):
        await connect_temporal(address=temporal.address, keys=None)
