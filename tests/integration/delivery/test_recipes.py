"""The examples of docs/recipes.md and docs/partners.md do what those pages say.

test_receivers.py runs the recipes that prescribe names and bytes.
"""

import json
import re
import subprocess
from textwrap import dedent

import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.account import Key
from tests.support.files import all_files, read_records
from tests.support.manual import example, recipes
from tests.support.mock_sftp import vendors
from tests.support.openssh import OpenSSH
from tests.support.programs import require
from tests.support.service import Service

RECIPES = recipes()
SECRETS = dict.fromkeys(("NITRO_PASSWORD", "AZURE_SFTP_PASSWORD"), OpenSSH.password) | {
    "NITRO_API_KEY": "abcd1234",
    "PARTNER_API_KEY": "abcd1234",
    "FTP_PASSWORD": "abcd1234",
    "PROXY_PASSWORD": "abcd1234",
    "SIGNING_PASSPHRASE": "phrase",
}


@pytest.fixture(scope="module")
def signer(gpg):
    return gpg.new_key(subkey=None, passphrase="phrase")


@pytest.fixture(scope="module")
def key_files(gpg, signer, tmp_path_factory):
    """A folder with the files that the examples name."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("ssh_key", "bank_ssh_key", "aws_ssh_key", "bastion_key"):
        Key(folder / name)
    for name in ("bank.asc", "partner.asc"):
        (folder / name).symlink_to(gpg.public(gpg.new_key())["file"])
    (folder / "acme-secret.asc").symlink_to(gpg.secret(signer, "phrase")["file"])
    return folder


@pytest.fixture(autouse=True)
def _among_the_credentials(key_files, monkeypatch):
    monkeypatch.chdir(key_files)
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def follow(running, check, key_files):
    """Points a recipe at a test server and runs its command. Gives the folder and the path."""

    def run(name, server):
        text, command = RECIPES[name]
        (recipe,) = yaml.safe_load(text.replace("{file: ", f"{{file: {key_files}/"))["destinations"]
        running(server)
        for setting in ("directory", "tempDirectory"):
            if recipe.get(setting, "").startswith("/"):
                (server.home / recipe[setting][1:]).mkdir(parents=True)
        folder = server.home / recipe["directory"].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(server, OpenSSH):
            recipe["directory"] = str(folder)
        recipe |= server.settings(directory=None)
        assert check(recipe).status == 0
        service = running(Service({"destinations": [recipe]}))
        require("curl", "curl")
        command = command.replace("http://127.0.0.1:8080", f"--noproxy '*' {service.url}")
        answer = json.loads(subprocess.check_output(["sh", "-c", command]))
        return folder, answer["files"][0]["path"]

    return run


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_loads_as_it_is(command, tmp_path, name):
    (tmp_path / "recipe.yaml").write_text(RECIPES[name][0])
    result = command("check", "--offline", "--config", tmp_path / "recipe.yaml")
    assert (result.status, result.out.splitlines()[1].split()[:2]) == (0, ["example", "for"])


def test_the_manual_shows_what_check_prints(command, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPES["dhs"][0])
    out = command("check", "--offline", "--config", tmp_path / "recipe.yaml").out
    shown = re.sub(r"\d+-\d+-\d{9}", "4242-0-505988571", dedent(out.partition("\n")[2]))
    assert shown == example("partners.md", "text", "Comparing with the partner's specification")


def test_nitro(follow):
    folder, path = follow("nitro", OpenSSH(sign_in="password"))
    assert re.fullmatch(r"\w+\.csv", path)
    assert (folder / path).read_bytes() == b'"id","region"\r\n"1","North"\r\n"2","South"\r\n'
    assert (folder / "ctlfile" / f"{path}.ctl").read_text().splitlines() == [
        f"uploadFilename={path}",
        "userAPIKey=abcd1234",
        "runTaskJob=jb_ftp_intelligentload__v",
        "targetTableName=sales_stg__c",
    ]


def test_bank(follow, gpg, signer):
    folder, _ = follow("bank", OpenSSH())
    assert gpg.decrypt(folder / "PAY_20270103_001.csv.pgp", signed_by=signer) == (
        b"iban,amount,reference\r\nGB33BUKB20201555555555,1250.10,Invoice 17\r\n"
    )


def test_aws(follow):
    folder, path = follow("aws", server := vendors.AwsTransfer())
    assert pq.read_table(folder / path).to_pylist() == [{"order": 1001}]
    assert (all_files(server.home), server.violations) == ([folder / path], [])


def test_azure(follow):
    folder, path = follow("azure", server := vendors.AzureBlob())
    assert read_records(folder / path) == [{"order": 1001}]
    assert (all_files(server.home), server.violations) == ([folder / path], [])


def test_the_settings_in_the_page_on_partners_load(mock_sftp, check):
    sections = ("Onboarding", "Encryption", "Proxies")
    settings = yaml.safe_load("".join(example("partners.md", "yaml", name) for name in sections))
    assert settings.keys() == {"jumpHost", "encrypt", "proxy"}
    assert check(mock_sftp.settings(**settings), "--offline").status == 0
