import pytest

from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_store import Keyring

OLD, NEW = Keyring.generate("old"), Keyring.generate("new")
SECRET = OLD.removeprefix("old:")


def test_keys_come_from_the_environment_newest_first(monkeypatch):
    assert Keyring.from_env() is None
    monkeypatch.setenv("PERDURE_KEYS", f"{NEW}, {OLD}")
    assert repr(Keyring.from_env()) == "Keyring(new, old)"


def test_the_newest_key_seals_and_older_ones_still_open():
    rotated = Keyring.parse(f"{NEW},{OLD}")
    assert rotated.decrypt(Keyring.parse(OLD).encrypt(b"before")) == b"before"
    assert Keyring.parse(NEW).decrypt(rotated.encrypt(b"after")) == b"after"


def test_sealing_hides_the_data_and_that_it_is_the_same():
    keys = Keyring.parse(Keyring.generate())
    assert b"canary" not in keys.encrypt(b"canary")
    assert keys.encrypt(b"canary") != keys.encrypt(b"canary")


def test_a_missing_key_and_a_wrong_key_are_told_apart():
    envelope = Keyring.parse(OLD).encrypt(b"data")
    with pytest.raises(Unavailable, match=r"key 'old'.*only 'new'"):
        Keyring.parse(NEW).decrypt(envelope)
    with pytest.raises(Unavailable, match="not the key that sealed it"):
        Keyring.parse(Keyring.generate("old")).decrypt(envelope)


def test_no_changed_or_shortened_envelope_opens():
    keys = Keyring.parse(OLD)
    envelope = keys.encrypt(b"data")
    for at in range(len(envelope)):
        flipped = envelope[:at] + bytes([envelope[at] ^ 0x80]) + envelope[at + 1 :]
        for damaged in (flipped, envelope[:at]):
            with pytest.raises(Unavailable):
                keys.decrypt(damaged)


@pytest.mark.parametrize(
    "setting",
    [SECRET, f"{SECRET}:abcd", f":{SECRET}", f"a:{SECRET[4:]}", f"a:{SECRET}!", f"{OLD},{OLD}"],
    ids=["no id", "reversed", "empty id", "short", "not base64", "same id"],
)
def test_a_bad_setting_is_explained_without_showing_the_key(setting):
    with pytest.raises(Unavailable, match="perdure keygen") as raised:
        Keyring.parse(setting)
    assert SECRET[8:20] not in str(raised.value)


def test_no_key_is_generated_that_could_not_be_read():
    with pytest.raises(InvalidValue):
        Keyring.generate("a,b")
