"""`decrypt.signedBy`, with files that GnuPG signed."""

from types import SimpleNamespace

import pytest

from app.errors import MalformedError
from app.sources.blocks import decryption_errors, encoding_of, unpack
from tests.support.gnupg import LONG_AGO, GnuPG
from tests.support.source_files import read, reading_for

pytestmark = pytest.mark.slow
ROWS = b"id\n1\n"


@pytest.fixture(scope="module")
def keys():
    with GnuPG() as gpg:
        ours, partner, stranger = gpg.new_key(), gpg.new_key(subkey=None), gpg.new_key(subkey=None)
        expired = gpg.new_key("ed25519", None, *LONG_AGO, life="1d")
        decrypt = {"privateKey": gpg.secret(ours), "signedBy": gpg.public(expired, partner)}
        decrypt = {name: {"file": str(key["file"])} for name, key in decrypt.items()}

        def message(*words, signer=None, data=ROWS):
            signing = ["--sign", "--local-user", signer] if signer else []
            return gpg.run(*words, *signing, stdin=data).stdout

        to_us = ["--encrypt", "--recipient", ours]
        yield SimpleNamespace(
            decrypt=decrypt,
            message=message,
            to_us=to_us,
            partner=partner,
            stranger=stranger,
            expired=expired,
        )


def test_a_good_signature_is_read_under_any_name(keys):
    sealed = keys.message(*keys.to_us, "--armor", signer=keys.partner)
    only_signed = keys.message(signer=keys.partner)
    assert read("csv", sealed, name="a.csv.asc", decrypt=keys.decrypt) == [{"id": "1"}]
    assert read("csv", only_signed, name="a.csv", decrypt=keys.decrypt) == [{"id": "1"}]


def test_a_signature_stays_good_after_its_key_expires(keys):
    signed = keys.message(*LONG_AGO, signer=keys.expired)
    assert read("csv", signed, name="a.pgp", decrypt=keys.decrypt) == [{"id": "1"}]


def test_a_whole_file_is_verified_and_not_unpacked(keys):
    reading = reading_for("file", decrypt=keys.decrypt)
    sealed = keys.message(*keys.to_us, signer=keys.partner)
    assert b"".join(unpack([sealed], "a.zip.pgp", reading)) == ROWS
    assert encoding_of("a.zip.pgp", reading.settings).inner_name == "a.zip"


def test_nothing_comes_out_of_a_file_without_a_good_signature(keys):
    signed = keys.message("--compress-algo", "none", signer=keys.partner)
    for data, name, cause in [
        (keys.message(*keys.to_us), "a.pgp", "is not signed"),
        (keys.message(*keys.to_us, signer=keys.stranger), "a.pgp", f"by {keys.stranger} is by"),
        (signed.replace(ROWS, b"id\n2\n"), "a.pgp", "no good signature"),
        (signed + keys.message("--store"), "a.pgp", "is damaged"),
        (ROWS, "a.csv", "is not OpenPGP"),
    ]:
        with pytest.raises(MalformedError, match=cause):
            next(iter(unpack([data], name, reading_for("csv", decrypt=keys.decrypt))))
    with pytest.raises(MalformedError, match="is not OpenPGP"):
        read("csv", b"", name="empty.csv", decrypt=keys.decrypt)


def test_sha1_and_a_revoked_key_are_refused():
    with GnuPG() as gpg:
        key = gpg.new_key("rsa2048")
        weak = gpg.run("--digest-algo", "SHA1", "--sign", stdin=ROWS).stdout
        good = gpg.run("--sign", stdin=ROWS).stdout
        decrypt = {"privateKey": {"file": str(gpg.secret(key)["file"])}}
        decrypt["signedBy"] = {"file": str(gpg.public(key)["file"])}
        with pytest.raises(MalformedError, match="SHA-1"):
            read("csv", weak, decrypt=decrypt)
        gpg.edit(key, "revkey", "y", "1", "", "y", "save")
        decrypt["signedBy"] = {"file": str(gpg.public(key)["file"])}
        with pytest.raises(MalformedError, match="revoked"):
            read("csv", good, decrypt=decrypt)
        [error] = decryption_errors(reading_for("csv", decrypt=decrypt).settings)
        assert "is revoked" in error


def test_the_key_is_checked_at_the_start(keys, tmp_path):
    assert not decryption_errors(reading_for("csv", decrypt=keys.decrypt).settings)
    (tmp_path / "key").write_text("ssh-ed25519 AAAA")
    decrypt = keys.decrypt | {"signedBy": {"file": str(tmp_path / "key")}}
    [error] = decryption_errors(reading_for("csv", decrypt=decrypt).settings)
    assert error.startswith("decrypt.signedBy: is not an OpenPGP public key")
