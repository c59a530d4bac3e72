"""GnuPG as the partner: it makes the keys, and reads what we send."""

import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import require

# The ! stops the clock. Otherwise a key can be a second newer than the next command's start.
LONG_AGO = ("--faked-system-time", "20200101T000000!")


class GnuPG:
    """`with GnuPG() as gpg:`. It has a key ring and an agent of its own."""

    def __enter__(self):
        self._gpg = require("gpg", "gnupg")
        # Not pytest's tmp_path, which is too long for the agent's socket.
        self._temporary = tempfile.TemporaryDirectory(prefix="gpg-")
        self.home = Path(self._temporary.name)
        (self.home / "gpg-agent.conf").write_text("s2k-count 65536\n")
        self._count = 0
        return self

    def __exit__(self, *_):
        subprocess.run(["gpgconf", "--homedir", self.home, "--kill", "gpg-agent"], check=True)
        self._temporary.cleanup()

    def run(self, *words, passphrase="", stdin=b""):
        """The result's `stderr` holds GnuPG's status lines."""
        options = ["--batch", "--no-tty", "--status-fd", "2", "--pinentry-mode", "loopback"]
        command = [self._gpg, "--homedir", self.home, *options, "--passphrase", passphrase, *words]
        result = subprocess.run(command, input=stdin, capture_output=True, check=False)
        result.stderr = result.stderr.decode(errors="replace")  # a signature's salt is binary
        assert result.returncode == 0, result.stderr
        return result

    def new_key(self, primary="ed25519", subkey="cv25519", *options, life="never", **run_options):
        """Generates a key and returns its fingerprint."""
        self._count += 1
        words = ["--quick-generate-key", f"Key {self._count}", primary, "sign,cert", life]
        key = self._created(self.run(*options, *words, **run_options))
        if subkey:
            self.add_subkey(key, subkey, *options, **run_options)
        return key

    def add_subkey(self, key, algorithm, *options, use="encr", life="never", **run_options):
        words = ["--quick-add-key", key, algorithm, use, life]
        return self._created(self.run(*options, *words, **run_options))

    def edit(self, key, *answers):
        self.run("--command-fd", "0", "--edit-key", key, stdin="\n".join([*answers, ""]).encode())

    def public(self, *keys, armor=True):
        """A credential that holds those public keys."""
        return self._save(self.run(*["--armor"] * armor, "--export", *keys))

    def secret(self, key, passphrase=""):
        return self._save(self.run("--armor", "--export-secret-keys", key, passphrase=passphrase))

    def decrypt(self, path, signed_by=None):
        result = self.run("--decrypt", path)
        status = result.stderr
        assert "DECRYPTION_OKAY" in status
        assert re.findall(r"VALIDSIG .* (\w+)\n", status) == ([signed_by] if signed_by else [])
        assert bool(signed_by) == ("GOODSIG" in status)
        return result.stdout

    def recipients(self, path):
        """The ids of the keys that can open a file."""
        return set(re.findall(r"ENC_TO (\w+)", self.run("--list-only", "-d", path).stderr))

    def _created(self, result):
        return re.search(r"KEY_CREATED \w (\w+)", result.stderr)[1]

    def _save(self, result):
        self._count += 1
        path = self.home / f"export-{self._count}"
        path.write_bytes(result.stdout)
        return {"file": path}
