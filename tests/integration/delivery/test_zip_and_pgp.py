"""unzip and GnuPG read our files, which keep within maxObjectBytes."""

import base64
import gzip
import io
import random
import subprocess
import threading
import zipfile

import pytest

from app import pgp
from tests.support.files import all_files
from tests.support.gnupg import LONG_AGO
from tests.support.in_process import InProcessService, failure, landed_paths, write_config
from tests.support.programs import require, wait_until
from tests.support.service import ndjson

BODY = ndjson([{"n": 1, "payee": "Zoë"}])
LIMIT = 64 * 1024
CURVE, RSA = ("ed25519", "cv25519"), ("rsa2048", "rsa2048")


def noise(records, size=300):
    source = random.Random(records)
    return ndjson({"x": base64.b85encode(source.randbytes(size)).decode()} for _ in range(records))


def unzip(path):
    return subprocess.check_output([require("unzip", "unzip"), "-p", path])


@pytest.fixture
def land(mock_sftp, in_process):
    """Posts a body to a destination with those settings, and gives the local files."""

    def post(body, name=None, **settings):
        answer = in_process(mock_sftp.settings(**settings)).post(body, name=name)
        return [mock_sftp.directory / path for path in landed_paths(answer)]

    return post


@pytest.fixture(scope="module")
def key(gpg):
    return gpg.new_key()


@pytest.mark.slow
@pytest.mark.parametrize("level", [None, 1, 9])
def test_a_zip_has_one_entry_named_as_the_file(land, level):
    (file,) = land(noise(500), compression="zip", compressionLevel=level)
    assert file.name.endswith(".ndjson.zip")
    assert unzip(file) == noise(500)
    with zipfile.ZipFile(file) as archive:
        assert archive.namelist() == [file.name.removesuffix(".zip")]


@pytest.mark.slow
def test_unzip_reads_the_zip64_form(land, monkeypatch):
    monkeypatch.setattr("app.formats.zip._ZIP64_FROM", 0)
    (file,) = land(BODY, compression="zip")
    assert b"PK\x06\x06" in file.read_bytes()
    assert unzip(file) == BODY


def test_a_named_zip_inside_pgp_drops_both_endings_from_its_entry(land, gpg, key):
    settings = {"compression": "zip", "encrypt": {"publicKey": gpg.public(key)}}
    (file,) = land(BODY, "Löhne.ndjson.ZIP.pgp", filePerBatch=True, **settings)
    with zipfile.ZipFile(io.BytesIO(gpg.decrypt(file))) as archive:
        assert archive.read("Löhne.ndjson") == BODY


@pytest.mark.parametrize("algorithms", [CURVE, RSA, ("nistp256", "nistp256")], ids=str)
def test_gnupg_decrypts_and_verifies(land, gpg, monkeypatch, algorithms):
    theirs, ours = gpg.new_key(*algorithms), gpg.new_key(algorithms[0], None, passphrase="sésame")
    monkeypatch.setenv("PHRASE", "sésame")
    signing = {"signWith": gpg.secret(ours, "sésame"), "passphrase": "PHRASE"}
    for body, armor in [(BODY, False), (BODY, True), (noise(2000), algorithms == RSA)]:
        encrypt = {"publicKey": gpg.public(theirs, armor=armor), "armor": armor, **signing}
        (file,) = land(body, encrypt=encrypt)
        assert file.name.endswith(".ndjson.gz.pgp")
        assert file.read_bytes().startswith(b"-----BEGIN PGP MESSAGE-----") == armor
        assert gzip.decompress(gpg.decrypt(file, signed_by=ours)) == body


@pytest.mark.parametrize("wrapping", ["zip", "pgp", "armor", "zip armor"])
def test_no_file_passes_max_object_bytes(land, gpg, key, wrapping):
    settings = {"compression": "zip" if "zip" in wrapping else "none", "maxObjectBytes": LIMIT}
    if wrapping != "zip":
        keys = {"publicKey": gpg.public(key), "signWith": gpg.secret(key)}
        settings["encrypt"] = keys | {"armor": "armor" in wrapping}
    files = land(noise(1000), **settings)
    sizes = sorted(file.stat().st_size for file in files)
    assert 0.8 * LIMIT <= sizes[1] <= sizes[-1] <= LIMIT
    for file in files:
        if "encrypt" in settings:
            file.write_bytes(gpg.decrypt(file, signed_by=key))
        if "zip" in wrapping:
            file.write_bytes(unzip(file))
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    assert sorted(lines) == sorted(noise(1000).splitlines())


def test_each_of_several_keys_can_open_the_file(land, gpg):
    keys = [gpg.new_key(subkey=None) for _ in range(2)]
    subkeys = {gpg.add_subkey(key, "cv25519")[-16:] for key in keys}
    (file,) = land(BODY, encrypt={"publicKey": gpg.public(*keys)})
    assert gpg.recipients(file) == subkeys


def test_a_key_saved_on_windows_or_pasted_with_a_greeting_works(land, gpg, key):
    saved = gpg.public(key)
    for before in ("", "Hello, here is our key:\n\n"):
        text = before + gpg.public(key)["file"].read_text()
        saved["file"].write_text(text, encoding="utf-8-sig", newline="\r\n")
        (file,) = land(BODY, compression="none", encrypt={"publicKey": saved})
        assert gpg.decrypt(file) == BODY


def revoke_subkey(gpg, key, number):
    gpg.edit(key, f"key {number}", "revkey", "y", "1", "", "y", "save")


@pytest.mark.parametrize("fate", ["expired", "revoked"])
def test_a_retired_subkey_cannot_open_the_file(land, gpg, fate):
    key = gpg.new_key("ed25519", None, *LONG_AGO)
    gpg.add_subkey(key, "cv25519", *LONG_AGO, life="1y" if fate == "expired" else "never")
    current = gpg.add_subkey(key, "cv25519")
    if fate == "revoked":
        revoke_subkey(gpg, key, 1)
    (file,) = land(BODY, encrypt={"publicKey": gpg.public(key)})
    assert gpg.recipients(file) == {current[-16:]}


def expired(gpg):
    return gpg.new_key(*CURVE, *LONG_AGO, life="1y")


def subkey_expired(gpg):
    key = gpg.new_key("ed25519", None, *LONG_AGO)
    gpg.add_subkey(key, "cv25519", *LONG_AGO, life="1y")
    return key


def revoked(gpg):
    gpg.edit(key := gpg.new_key(), "revkey", "y", "1", "", "y", "save")
    return key


def subkey_revoked(gpg):
    revoke_subkey(gpg, key := gpg.new_key(), 1)
    return key


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (expired, "expired on 2020-12-31"),
        (subkey_expired, "expired on 2020-12-31"),
        (revoked, "is revoked"),
        (subkey_revoked, "no usable encryption subkey"),
        (lambda gpg: gpg.new_key(subkey=None), "no usable encryption subkey"),
        (lambda gpg: gpg.new_key("rsa1024", "rsa1024"), "too weak"),
        (lambda gpg: gpg.new_key("rsa2048", "cv25519", "--cert-digest-algo", "SHA1"), "SHA-1"),
        (lambda gpg: gpg.new_key("ed25519", "elg1024"), "ElGamal"),
    ],
)
def test_an_unusable_public_key_stops_the_start(mock_sftp, check, gpg, make, words):
    key = make(gpg)
    result = check(mock_sftp.settings(encrypt={"publicKey": gpg.public(key)}), "--offline")
    assert result.status == 2
    assert f"destinations[0].encrypt.publicKey: the key {key}" in result.err
    assert words in result.err


def test_an_unusable_signing_key_stops_the_start(mock_sftp, check, gpg, key, monkeypatch):
    monkeypatch.setenv("PHRASE", "not-the-phrase")
    locked = gpg.secret(gpg.new_key(passphrase="phrase"), "phrase")
    for signing, words in [
        ({"signWith": gpg.secret(expired(gpg))}, "expired"),
        ({"signWith": gpg.secret(revoked(gpg))}, "revoked"),
        ({"signWith": gpg.public(key)}, "is not one OpenPGP private key"),
        ({"signWith": locked}, "passphrase is not set"),
        ({"signWith": locked, "passphrase": "PHRASE"}, "passphrase does not unlock it"),
    ]:
        encrypt = {"publicKey": gpg.public(key), **signing}
        result = check(mock_sftp.settings(encrypt=encrypt), "--offline")
        assert result.status == 2, words
        assert "encrypt.signWith" in result.err
        assert words in result.err
        assert "not-the-phrase" not in result.err


def test_a_signing_key_that_expires_while_in_use_is_noticed(gpg, monkeypatch):
    monkeypatch.setattr(pgp, "_SIGNER_SECS", 0.1)
    gpg.run("--quick-set-expire", key := gpg.new_key("ed25519", None, *LONG_AGO), "seconds=2")
    signer = pgp.PrivateKey(gpg.secret(key)["file"].read_bytes())
    with pytest.raises(pgp.PgpError, match="expired"):
        wait_until(lambda: pgp.check_signing_key(signer))


def test_a_key_file_is_read_anew_and_a_bad_one_lets_nothing_out(mock_sftp, in_process, gpg, key):
    public = gpg.public(key)
    service = in_process(mock_sftp.settings(encrypt={"publicKey": public}))
    public["file"].write_text("not a key")
    assert "encrypt.publicKey: is not an OpenPGP public key" in failure(service.post(BODY))
    gpg.public(expired(gpg))["file"].replace(public["file"])
    assert "expired on" in failure(service.post(BODY))
    assert all_files(mock_sftp.directory) == []

    renewed = gpg.new_key(subkey=None)
    subkey = gpg.add_subkey(renewed, "cv25519")
    gpg.public(renewed)["file"].replace(public["file"])
    (path,) = landed_paths(service.post(BODY))
    assert gpg.recipients(mock_sftp.directory / path) == {subkey[-16:]}


def test_stopping_joins_the_threads_that_encrypt(mock_sftp, gpg, key, tmp_path):
    settings = mock_sftp.settings(encrypt={"publicKey": gpg.public(key)})
    before = set(threading.enumerate())
    with InProcessService(write_config(tmp_path, settings)) as service:
        assert landed_paths(service.post(BODY))
        started = [t for t in set(threading.enumerate()) - before if t.name.startswith("encrypt")]
    assert started
    assert not any(thread.is_alive() for thread in started)


def test_messages_appended_to_one_file_are_refused_rather_than_read_in_part(gpg, tmp_path):
    key = gpg.new_key()
    secret = pgp.PrivateKey(gpg.secret(key)["file"].read_bytes())
    message = gpg.run("--armor", "--encrypt", "--recipient", key, stdin=BODY).stdout
    sealed, plain = tmp_path / "sealed", tmp_path / "plain"
    sealed.write_bytes(message)
    pgp.decrypt_file(sealed, plain, secret)
    assert plain.read_bytes() == BODY

    sealed.write_bytes(message * 2)
    with pytest.raises(pgp.PgpError, match="several OpenPGP messages"):
        pgp.decrypt_file(sealed, plain, secret)
    assert not plain.exists()
