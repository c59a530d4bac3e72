"""The errors in a hosted source's settings."""

import json

import asyncssh
import pytest

from app.errors import ConfigError
from app.runtime import load_config

KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC = KEY.export_public_key().decode()
SOURCE = {"id": "in", "type": "hosted", "username": "acme", "authorizedKeys": [PUBLIC]}
SOURCE |= {"format": "ndjson", "destination": "out"}


def errors(folder, *sources, **top):
    out = {"id": "out", "type": "http", "url": "https://example.com"}
    config = {"destinations": [out], "sources": [SOURCE | each for each in sources], **top}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError) as caught:
        load_config(folder / "config.json")
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"authorizedKeys": []}, "set password, authorizedKeys or both"),
        ({"authorizedKeys": [PUBLIC[:40]]}, "authorizedKeys[0]: must be a whole public key"),
        ({"authorizedKeys": [f'from="192.0.2.1" {PUBLIC}']}, "with no options before it"),
        ({"authorizedKeys": [PUBLIC + PUBLIC]}, "holds several keys"),
        ({"authorizedKeys": [KEY.export_private_key().decode()]}, "is a private key"),
        ({"username": "a b"}, "username: must be up to 128 letters"),
        ({"home": "up"}, "home: must start with /"),
        ({"home": "/up/../x"}, "home: has a folder that is"),
        ({"home": "/up", "paths": ["/upper/*"]}, "/upper/* must be under home (/up)"),
        ({"afterRead": {"moveTo": "../done"}}, "../done must be under home"),
        ({"allowFrom": ["192.0.2.1/24"]}, "allowFrom[0]: must be an address, or a range"),
        ({"allowFrom": []}, "allowFrom: needs at least 1 entry"),
        ({"port": 22}, "go under the top-level server"),
        ({"mode": "tail"}, "mode tail cannot be hosted"),
        ({"startFrom": "now"}, "startFrom: now cannot be hosted"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_setting_is_named(tmp_path, settings, message):
    found = errors(tmp_path, settings)
    assert message in found
    assert "BEGIN" not in found


def test_two_sources_cannot_share_a_user(tmp_path):
    assert "sources[1].username: acme is used twice" in errors(tmp_path, {}, {"id": "other"})


def test_a_host_key_must_be_a_private_key(tmp_path):
    (tmp_path / "key").write_text(PUBLIC)
    server = {"privateKey": {"file": str(tmp_path / "key")}}
    assert "server.privateKey: must be a private" in errors(tmp_path, {}, server=server)
