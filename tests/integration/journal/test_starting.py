"""What the commands do with the journal when they start and stop."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from app.cli import main
from app.journal.stores import FILE_NAME
from tests.support.journals import in_postgresql
from tests.support.postgresql import PASSWORD
from tests.support.programs import IS_ROOT, LOOPBACK, require
from tests.support.service import Service, product_environment, run_cli

_START_ON_INPUT = """
import asyncio, json, sys
import app.journal.postgresql
from tests.support.journals import new_journal

async def start():
    await (journal := new_journal(json.loads(line))).start()
    print(journal.status().last_error or journal.lease % 2048, flush=True)
    await journal.database.close()

print(flush=True)
for line in sys.stdin:
    asyncio.run(start())
"""


@pytest.fixture
def partner(mock_sftp):
    return {"destinations": [{"id": "partner", **mock_sftp.settings()}]}


@pytest.fixture
def check(tmp_path, partner, capsys):
    """`check(settings)` gives the exit status of `sftpost check`, and its line on the journal."""

    def run(settings, *options):
        (path := tmp_path / "config.json").write_text(json.dumps(partner | settings, default=str))
        status = main(["check", "--config", str(path), *options])
        lines = "".join(capsys.readouterr()).splitlines()
        return status, next((line for line in lines if " journal: " in line), lines[-1])

    return run


@pytest.mark.slow
def test_processes_start_together_on_an_empty_database(tmp_path, shared_postgresql):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", _START_ON_INPUT]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, env=product_environment(), **options))
            for _ in range(3)
        ]
        assert [process.stdout.readline() for process in processes] == ["\n"] * 3
        empty = [{"stateDir": str(tmp_path / str(number))} for number in range(10)]
        empty += [in_postgresql(shared_postgresql.new_database()) for _ in range(3)]
        for settings in empty:
            for process in processes:
                print(json.dumps(settings), file=process.stdin)
            slots = [process.stdout.readline().strip() for process in processes]
            assert sorted(slots) == ["0", "1", "2"]


@pytest.mark.slow
def test_sigterm_ends_a_service_whose_database_is_frozen(partner, postgresql, start_service):
    service = start_service(partner | in_postgresql(postgresql.url))
    assert service.metric("sftpost_journal_up") == 1
    with postgresql.frozen():
        assert service.terminate() == 0
    assert '"level": "error"' not in service.logs
    assert "Traceback" not in service.logs


@pytest.mark.parametrize(
    "url",
    [
        "staple",
        f"host={LOOPBACK} password=staple",
        f"mysql://me:staple@{LOOPBACK}/db",
        f"postgresql+psycopg://me:staple@{LOOPBACK}/db",
        f"postgresql://me:100%staple@{LOOPBACK}/db",
        f"postgresql://me:a@staple@{LOOPBACK}/db",
        f"postgresql://me:1/staple@{LOOPBACK}/db",
        f"postgresql://{LOOPBACK}?password=a@staple",
        f"postgresql://{LOOPBACK}/db?staple=1",
        "postgresql://me:staple/db",
    ],
)
def test_a_credential_that_is_no_postgresql_url_is_refused(check, url):
    status, line = check(in_postgresql(url), "--offline")
    assert (status, "staple" in line) == (2, False)
    assert line.startswith("sftpost: database: must hold a URL such as postgresql://")


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:a%40%2F%3F%25:#b@[::1]:5432,other/db?sslmode=verify-full",
        "postgresql:///db?host=/run/postgresql&user=me@server\n",
    ],
)
def test_libpqs_forms_of_url_are_accepted(check, url):
    assert check(in_postgresql(url), "--offline")[0] == 0


@pytest.mark.slow
def test_check_tests_the_database_and_changes_nothing(check, shared_postgresql, postgresql_url):
    line = "ok    journal: the database is empty, and can take the tables"
    assert check(in_postgresql(postgresql_url)) == (0, line)
    query = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    assert shared_postgresql.query(query, postgresql_url) == []

    status, line = check(in_postgresql(postgresql_url.replace(PASSWORD, "wrong")))
    assert (status, line.startswith("FAIL  journal: no connection")) == (1, True)

    shared_postgresql.query("REVOKE CREATE ON SCHEMA public FROM PUBLIC", postgresql_url)
    shared_postgresql.query(f"ALTER DATABASE {postgresql_url.rpartition('/')[2]} OWNER TO admin")
    line = "FAIL  journal: the database: permission denied for schema public"
    assert check(in_postgresql(postgresql_url)) == (1, line)


def test_a_damaged_file_stops_the_start_and_is_kept(check, refused_start, tmp_path):
    (path := tmp_path / FILE_NAME).write_bytes(content := b"not a database" * 100)
    message = f"{path} is damaged: file is not a database. Restore it from a backup, or move it"
    status, line = check({"stateDir": tmp_path})
    assert (status, line.startswith(f"FAIL  journal: {message}")) == (1, True)
    assert refused_start({"stateDir": tmp_path}).startswith(f"sftpost: {message}")
    assert path.read_bytes() == content


class _ReadOnlyService(Service):
    """Its default `stateDir` holds a journal, and cannot be written."""

    def prepare(self):
        super().prepare()
        self.write(f"state/{FILE_NAME}", "").parent.chmod(0o500)

    def command(self):
        as_user = [require("setpriv", "util-linux"), "--bounding-set=-dac_override"]
        return [*(as_user if IS_ROOT else []), *super().command()]


@pytest.mark.slow
def test_without_a_writable_folder_the_journal_is_in_memory(partner, running):
    service = running(_ReadOnlyService(partner))
    assert service.metric("sftpost_journal_up") == 1
    assert service.terminate() == 0
    assert service.logs.count("the journal is kept in memory") == 1


def test_a_state_dir_that_was_set_must_be_usable(check, refused_start):
    Path("file").touch()
    reason = f"{Path.cwd()}/file is not a directory"
    line = f"FAIL  journal: stateDir file/state cannot be used: {reason}"
    assert check({"stateDir": "file/state"}, "--destination", "partner") == (1, line)
    message = "sftpost: stateDir file/state cannot be used: Not a directory\n"
    assert refused_start({"stateDir": "file/state"}) == message


def test_check_says_where_the_journal_will_be(check):
    assert check({}) == (0, f"ok    journal: state/{FILE_NAME} can be created")
    Path("state").touch()
    status, line = check({})
    assert (status, line.startswith("ok    journal: will be in memory")) == (0, True)


def test_check_and_demo_make_no_state_folder(check):
    assert check({})[0] == run_cli("demo", "--once", "--port", 0).returncode == 0
    assert [path.name for path in Path.cwd().iterdir()] == ["inbox"]


def test_the_clients_import_no_database_library():
    code = "import sys, app.cli.send, app.cli.put, app.cli.keyscan; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=product_environment())
    assert {b"app.cli.put", b"sqlalchemy", b"psycopg"} & {*modules.split()} == {b"app.cli.put"}
