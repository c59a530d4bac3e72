import json

import pytest

from app.config.root import Config, load, parse
from app.errors import ConfigError
from tests.support.generated import generated_files
from tests.support.settings_page import settings_page

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtm6nK0fyC7mHf0Zt0eXQ0mJ0cM1c3k9m0pVn8qk2Lr"
DESTINATION = {
    "id": "partner",
    "type": "sftp",
    "host": "sftp.example.com",
    "username": "acme",
    "password": "PARTNER_PASSWORD",
    "hostKey": HOST_KEY,
}


@pytest.fixture(autouse=True)
def _password(monkeypatch):
    monkeypatch.setenv("PARTNER_PASSWORD", "hunter2")


def destination(top=None, **settings):
    given = {k: v for k, v in {**DESTINATION, **settings}.items() if v is not None}
    return parse({"destinations": [given], **(top or {})}).destinations[0]


def faults(top=None, **settings):
    with pytest.raises(ConfigError) as refused:
        destination(top, **settings)
    return refused.value.messages


def test_if_unconfirmed_needs_a_rename():
    (fault,) = faults(ifUnconfirmed="fail", rename=False)
    assert "ifUnconfirmed: cannot be used with rename: false" in fault


def test_defaults():
    settings = destination()
    assert (settings.port, settings.directory, settings.prefix) == (22, "", "%Y/%m/%d/%H/")
    assert (settings.format, settings.compression, settings.newlines) == (
        "ndjson",
        "gzip",
        "escape",
    )
    assert (settings.max_object_bytes, settings.buffer_bytes) == (64 * 2**20, 256 * 2**20)
    assert (settings.in_flight, settings.stall_after_secs, settings.file_interval_secs) == (
        4,
        30,
        60,
    )


@pytest.mark.parametrize(
    ("settings", "hold"),
    [({}, 3), ({"fileIntervalSecs": 60}, 60), ({"fileIntervalSecs": 60, "holdSecs": 0.5}, 0.5)],
)
def test_the_hold_follows_the_interval_only_when_that_is_set(settings, hold):
    assert destination(**settings).hold == hold


@pytest.mark.parametrize(
    ("text", "size"),
    [(65536, 65536), ("128 MiB", 2**27), ("32 MB", 32_000_000), ("1.5gib", 3 * 2**29)],
)
def test_sizes(text, size):
    assert destination(maxObjectBytes=text).max_object_bytes == size


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("inFlight", 65, "from 1 to 64"),
        ("maxObjectBytes", "63 KiB", "from 64 KiB to 64 GiB"),
        ("bufferBytes", "33 TiB", "from 4 MiB to 32 TiB"),
        ("bufferBytes", "lots", "128 MiB"),
        ("stallAfterSecs", 14, "from 15 to 120"),
        ("fileIntervalSecs", 4, "from 5 to 3600"),
        ("holdSecs", -1, "from 0 to 3600"),
        ("maxErrorCount", True, "from 0 to 1000000"),
        ("id", "partner inbox", "letters, digits"),
        ("id", 7, "quotes"),
        ("extension", "a/b", "letters, digits"),
        ("columns", [], "at least 1 entry"),
        ("prefix", "x" * 190, "too long"),
        ("format", "xml", "'ndjson'"),
        ("prefix", "%Q/", "%%"),
        ("prefix", "/in/", "starts with /"),
        ("field", "message", "only to format text or bytes"),
        ("newlines", "refuse", "only to format bytes"),
        ("compressionLevel", 10, "from 1 to 9"),
        ("hostKey", "AAAA", "keyscan"),
        ("host", "sftp://sftp.example.com", "no sftp://"),
        ("username", 1234, "quotes"),
        ("maxObjectByte", 1, "did you mean maxObjectBytes?"),
        ("hold_secs", 1, "did you mean holdSecs?"),
        ("overwrite", True, "did you mean ifExists: replace?"),
        ("remote_dir", "/in", "did you mean directory?"),
        ("delimiter", ";", "did you mean csv: {delimiter: ...}?"),
        ("qqq", 1, "docs/settings.md lists them all"),
        ("format", "CSV", "in that letter case"),
        ("format", "zip", "file delivers a zip"),
        ("controlFile", ".done", "such as {extension: .done}"),
        ("fileName", "A_YYYYMMDD_{random}.csv", "%Y%m%d for YYYYMMDD"),
        ("fileName", "A_{date}.csv", "such as %Y%m%d"),
        ("timezone", "new york", "such as America/New_York"),
        ("username", None, "is required"),
    ],
)
def test_a_fault_names_its_place_and_what_is_allowed(name, value, words):
    (fault,) = faults(**{name: value})
    assert fault.startswith(f"destinations[0].{name}: ")
    assert words in fault


def test_all_faults_are_listed_at_once():
    found = faults({"maxBodyByte": 1}, port=0, format="xml", password="UNSET_VARIABLE")
    places = {fault.split(":")[0].removeprefix("destinations[0].") for fault in found}
    assert places == {"maxBodyByte", "port", "format", "password"}


def test_a_password_or_a_key_is_needed():
    assert faults(password=None) == (
        "destinations[0].privateKey: set password, privateKey or both",
    )


@pytest.mark.parametrize(
    "pasted", ["hunter2", "p@ss word!", "-----BEGIN KEY-----\nhunter2", {"file": "hunter2"}, 22222]
)
def test_a_pasted_secret_is_never_repeated(pasted):
    (fault,) = faults(password=pasted)
    assert fault.startswith("destinations[0].password: ")
    assert not any(secret in fault for secret in ("hunter2", "p@ss", "22222"))


def test_a_credential_file_is_read_again_and_loses_one_line_end(tmp_path):
    secret = tmp_path / "login" / "2"
    secret.parent.mkdir()
    secret.write_bytes(b"first \r\n")
    top = {"secretsDir": str(tmp_path)}
    password = destination(top, password={"secret": "login", "version": 2}).password
    assert password.read() == "first "
    secret.write_bytes(b"second\n\n")
    assert password.read() == "second\n"


def test_a_token_must_name_known_destinations():
    token = {"name": "billing", "token": "PARTNER_PASSWORD", "destinations": ["partnr"]}
    (fault,) = faults({"tokens": [token]})
    assert fault.startswith("tokens[0].destinations: partnr")


def test_a_list_left_blank_does_not_give_a_token_everything():
    token = {"name": "billing", "token": "PARTNER_PASSWORD", "destinations": None}
    (fault,) = faults({"tokens": [token]})
    assert fault.startswith("tokens[0].destinations: is blank")


def test_two_tokens_cannot_share_a_secret():
    tokens = [{"name": name, "token": "PARTNER_PASSWORD", "prefix": f"{name}/"} for name in "ab"]
    assert faults({"tokens": tokens}) == (
        "tokens[1].token: holds the same secret as tokens[0]; each needs its own",
    )


def test_an_unknown_type_is_told_the_known_ones():
    known = "'sftp', 'ftp', 'ftps', 'directory', 's3', 'http'"
    assert faults(type="SFTP") == (
        f"destinations[0]: type must be one of {known}, in that letter case",
    )


def test_a_json_file_cannot_set_a_name_twice(tmp_path):
    (tmp_path / "config.json").write_text('{"tokens": [{"name": "a"}], "tokens": []}')
    with pytest.raises(ConfigError, match="tokens is set twice"):
        load(tmp_path / "config.json")


@pytest.mark.parametrize("code", ["0123", "12:30", "20270103_001"])
def test_a_code_that_yaml_takes_for_a_number_keeps_its_spelling(tmp_path, code):
    settings = {**DESTINATION, "controlFile": {"lines": {"run": "CODE"}}}
    text = json.dumps({"destinations": [settings]}).replace('"CODE"', code)
    (tmp_path / "config.yaml").write_text(text)
    assert load(tmp_path / "config.yaml").destinations[0].control_file.lines == {"run": code}


@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
def test_a_file_with_a_bom_and_crlf_loads(tmp_path, name):
    text = json.dumps({"destinations": [DESTINATION]}, indent=2).replace("\n", "\r\n")
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert load(tmp_path / name).destinations[0].id == "partner"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("auth: none\nauth: none\n", "line 2: auth is set twice"),
        ("a:\n  prefix: %Y/\n", "put the value in single quotes"),
        ("password: [hunter2\n", "line 2"),
        ("password: *hunter2\n", "line 1: .* put the value in single quotes"),
        ("password: !hunter2\n", "line 1: .* put the value in single quotes"),
        ("password: !hunter2!x\n", "line 1: .* put the value in single quotes"),
        ("fileName: {stem}.asc\n", "line 1: .* holds { or } in quotes"),
        ("a:\n\tport: 22\n", "line 2: has a tab"),
        ("", "must be a map"),
    ],
)
def test_broken_yaml_is_explained_without_quoting_it(tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words) as refused:
        load(tmp_path / "config.yaml")
    assert "hunter2" not in str(refused.value)


def test_the_generated_documents_are_current():
    for path, text in generated_files().items():
        assert path.read_text() == text, f"{path.name} is out of date: run make openapi"


def test_every_setting_has_a_description_and_a_row_in_the_reference():
    page, schema = settings_page(), Config.model_json_schema()  # the first adds the descriptions
    rows = [line for line in page.splitlines() if line.startswith("| `")]
    for group in (schema, *schema["$defs"].values()):
        for name, setting in group["properties"].items():
            description = " ".join(setting.get("description", "").split())
            assert description, f"{group['title']}.{name} has no description"
            assert any(row.startswith(f"| `{name}` |") and description in row for row in rows), name
