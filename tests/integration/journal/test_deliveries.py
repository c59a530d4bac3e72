"""The routes under /v1/deliveries, on a runtime in the test's process."""

import hashlib
from contextlib import AsyncExitStack

import httpx
import pytest

from app.api.app import create_app
from app.config.root import parse
from app.errors import ConfigError
from app.journal import schema
from app.runtime import Runtime
from tests.support.files import visible_files
from tests.support.filled_journal import FOREVER, connected, fill
from tests.support.journals import eventually, in_postgresql

TOKENS = {
    "acme": {"prefix": "acme/"},
    "globex": {},
    "admin": {"admin": True},
    "viewer": {"viewer": True},
    "admin-of-b": {"admin": True, "destinations": ["b"]},
    "viewer-of-nothing": {"viewer": True, "sources": []},
}


class Caller(httpx.AsyncClient):
    async def call(self, method, path, token="admin", headers=(), **options):
        headers = {"Authorization": f"Bearer secret-{token}", **dict(headers)}
        return await self.request(method, f"/v1/{path}", headers=headers, **options)

    async def send_batch(self, token="acme", destination="a", key=None, records=1, **headers):
        headers |= {"Idempotency-Key": key.encode()} if key else {}
        path = f"destinations/{destination}/batches"
        return await self.call("POST", path, token, headers, json=[{"n": 1}] * records)

    async def listed(self, token="admin", **filters):
        answer = await self.call("GET", "deliveries", token, params=filters)
        return answer.raise_for_status().json()["deliveries"]

    async def ids(self, token="admin", **filters):
        return [delivery["id"] for delivery in await self.listed(token, **filters)]

    async def confirm(self, delivery, token="admin", **body):
        return await self.call("POST", f"deliveries/{delivery}/confirmation", token, json=body)


@pytest.fixture
async def start(mock_sftp, monkeypatch):
    """Returns a `Caller`. The destinations `a` and `b` take records, and `whole` takes files."""
    for name in TOKENS:
        monkeypatch.setenv(name.upper().replace("-", "_"), f"secret-{name}")
    tokens = [{"name": n, "token": n.upper().replace("-", "_"), **TOKENS[n]} for n in TOKENS]

    async def start(settings, **more):
        destinations = [mock_sftp.settings(id=name, holdSecs=0, **more) for name in "ab"]
        destinations.append(mock_sftp.settings(id="whole", format="file"))
        config = parse({"tokens": tokens, "destinations": destinations, **settings})
        runtime = await stack.enter_async_context(Runtime(config))
        transport = httpx.ASGITransport(create_app(runtime))
        caller = await stack.enter_async_context(Caller(transport=transport, base_url="http://x"))
        caller.runtime = runtime
        return caller

    async with AsyncExitStack() as stack:
        yield start


def lose_a_rename(server):
    """The file is then under neither name."""
    server.on("rename", lambda call: server.local_path(call.path).unlink())
    server.drop("rename")


def cause(response):
    return response.status_code, response.json()["cause"]


async def test_a_delivery_shows_what_its_response_said(start, journal_settings, mock_sftp):
    api = await start(journal_settings)
    sent = (await api.send_batch(key="März 1", records=3, **{"X-Request-Id": "mine"})).json()
    found = (await api.call("GET", f"deliveries/{sent['id']}", "acme")).json()

    (file,) = sent["files"]
    content = (mock_sftp.directory / file["path"]).read_bytes()
    assert (file["bytes"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    assert found.pop("receivedAt") <= found["landedAt"]
    assert found == sent | {
        "files": [file | {"state": "landed", "controlFile": None, "decided": None}],
        "destination": "a",
        "token": "acme",
        "key": "März 1",
        "requestId": "mine",
        "state": "landed",
        "rejected": 0,
        "dueAt": None,
        "cause": None,
        "detail": None,
    }


async def test_filters_and_pages(start, journal_settings, mock_sftp):
    api = await start(journal_settings, retryForSecs=0)
    first = (await api.send_batch(key="März 1", **{"X-Request-Id": "mine"})).json()["id"]
    whole = (await api.call("PUT", "destinations/whole/files/a b", content=b"x")).json()["id"]
    mock_sftp.fail("rename", times=None)
    failed = (await api.send_batch(destination="b")).json()["id"]
    assert (await api.call("POST", "destinations/a/batches", json=[1, 2])).is_client_error

    newest, middle, _ = await api.listed()
    assert (newest["state"], newest["cause"], newest["files"]) == ("failed", "server", [])
    assert (newest["landedAt"], "Failure" in newest["detail"]) == (None, True)
    for filters, expected in [
        ({}, [failed, whole, first]),
        ({"destination": "b"}, [failed]),
        ({"key": "März 1"}, [first]),
        ({"requestId": "mine"}, [first]),
        ({"path": "a b"}, [whole]),
        ({"state": "landed"}, [whole, first]),
        ({"state": "failed"}, [failed]),
        ({"since": middle["receivedAt"]}, [failed, whole]),
        ({"until": middle["receivedAt"].removesuffix("Z")}, [first]),
        ({"since": "0001-01-01", "until": "9999-12-31T23:59:59-05:00"}, [failed, whole, first]),
        ({"limit": 1, "before": failed}, [whole]),
        ({"before": "0" * 16}, []),
        ({"key": "März 1", "destination": "b"}, []),
        ({"key": "\0", "path": "\0", "requestId": "\0", "destination": "\0"}, []),
    ]:
        assert await api.ids(**filters) == expected, filters


async def test_a_bad_filter_or_id_is_named(start):
    api = await start({})
    for query, words in {
        "request_id=1": "no filter 'request_id'; there are: destination, key, requestId",
        "state=failed&state=landed": "state is given twice",
        "state=lost": "state: must be 'queued', 'landing'",
        "key=": "key: ",
        "since=yesterday": "since: must be a time",
        "until=2027-03-31T14:30+01:00": "%2B",
        "since=2027-03-31&until=2027-03-31": "before until",
        "limit=101": "limit: must be less than or equal to 100",
        "before=12": "before: ",
    }.items():
        answer = await api.call("GET", f"deliveries?{query}")
        assert (answer.status_code, words in answer.json()["detail"]) == (400, True), answer.text
    for name in ("12", "f" * 16, "0" * 16):
        assert cause(await api.call("GET", f"deliveries/{name}")) == (404, "not_found")


async def test_each_token_sees_its_part(start, journal_settings):
    api = await start(journal_settings)
    senders = ("globex", "b"), ("acme", "b"), ("acme", "a")
    ids = [(await api.send_batch(*sender, key="k")).json()["id"] for sender in senders][::-1]
    seen = {"acme": ids[:2], "globex": ids[2:], "admin": ids, "viewer": ids}
    for token, expected in (seen | {"admin-of-b": ids[1:], "viewer-of-nothing": []}).items():
        assert await api.ids(token) == await api.ids(token, key="k") == expected
        assert await api.ids(token, destination="a") == [i for i in expected if i == ids[0]]
        for name in ids:
            answer = await api.call("GET", f"deliveries/{name}", token)
            assert answer.status_code == (200 if name in expected else 404)


async def test_a_viewer_only_reads(start):
    api = await start({})
    assert (await api.call("GET", "destinations/a", "viewer")).status_code == 200
    for call in (
        "POST destinations/a/batches",
        "PUT destinations/whole/files/a",
        "POST sources/any/runs",
        f"POST deliveries/{'0' * 16}/confirmation",
        f"DELETE deliveries/{'0' * 16}",
    ):
        assert cause(await api.call(*call.split(), "viewer", json=[{}])) == (403, "forbidden")


@pytest.mark.parametrize("more", [{"admin": True}, {"prefix": "a/"}])
def test_a_viewer_has_no_setting_that_it_could_not_use(more, mock_sftp, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    token = {"name": "a", "token": "TOKEN", "viewer": True, **more}
    with pytest.raises(ConfigError, match=r"tokens\[0\]: .*viewer"):
        parse({"tokens": [token], "destinations": [mock_sftp.settings(id="a")]})


@pytest.mark.parametrize("arrived", [True, False])
async def test_an_admin_says_whether_it_arrived(start, journal_settings, mock_sftp, arrived):
    api = await start(journal_settings, ifUnconfirmed="fail")
    lose_a_rename(mock_sftp)
    name = (await api.send_batch(key="k")).json()["id"]
    assert cause(await api.send_batch(key="k")) == (503, "unconfirmed")
    (waiting,) = await api.listed(state="unconfirmed")
    assert [(f["state"], f["decided"]) for f in waiting["files"]] == [("unconfirmed", "fail")]
    gauge = api.runtime.pruner.count_awaiting_admin
    await gauge()
    assert 'sftpost_unconfirmed_deliveries{destination="a"} 1.0' in (await api.get("/metrics")).text

    assert (await api.confirm(name, "acme", arrived=arrived)).status_code == 403
    assert (await api.confirm(name, "admin-of-b", arrived=arrived)).status_code == 404
    for body in ({}, {"arrived": "no"}, {"arrived": True, "note": "x" * 2000}):
        assert (await api.confirm(name, **body)).status_code == 400
    decided = (await api.confirm(name, arrived=arrived)).json()
    files = [(file["state"], file["decided"]) for file in decided["files"]]
    assert (decided["state"], files) == (
        ("landed", [("landed", "admin")]) if arrived else ("failed", [])
    )
    assert cause(await api.confirm(name, arrived=not arrived)) == (409, "nothing_to_decide")
    await gauge()
    assert 'sftpost_unconfirmed_deliveries{destination="a"} 0.0' in (await api.get("/metrics")).text

    repeat = await api.send_batch(key="k")
    assert (repeat.status_code, repeat.json()["id"]) == (200, name)
    assert len(visible_files(mock_sftp.directory)) == (0 if arrived else 1)


async def test_an_admin_must_retry_while_a_process_examines_the_file(start, tmp_path):
    api = await start(settings := {"stateDir": str(tmp_path)})
    with connected(settings) as connection:
        (name,) = fill(connection, 1, state="'unconfirmed'", file_state="'open'")
        connection.execute(schema.files.update().values(owner=api.runtime.journal.lease))
    assert cause(await api.confirm(f"{name:016x}", arrived=False)) == (503, "try_later")


async def test_a_file_that_was_assumed_to_have_landed_is_marked(start, mock_sftp):
    api = await start({}, ifUnconfirmed="assumeLanded")
    lose_a_rename(mock_sftp)
    assert (await api.send_batch(key="k")).status_code == 200
    ((file,),) = [delivery["files"] for delivery in await api.listed()]
    assert (file["state"], file["decided"]) == ("landed", "assumeLanded")


async def test_a_file_without_its_control_file_is_incomplete(start, mock_sftp):
    api = await start({}, controlFile={"extension": ".done"}, retryForSecs=0)
    mock_sftp.fail("open", path="*.done*", times=None)
    mock_sftp.fail("rename", path="*.done", times=None)
    mock_sftp.fail("remove", times=None)
    assert (await api.send_batch()).status_code == 503
    (delivery,) = await api.listed(state="failed")
    assert [file["state"] for file in delivery["files"]] == ["incomplete"]


async def test_a_full_journal_refuses_only_new_keys(start, journal_settings):
    api = await start(journal_settings | {"journal": {"maxBytes": "1 MiB"}})
    assert (await api.send_batch(key="first")).status_code == 200
    with connected(journal_settings) as connection:
        fill(connection, 1000, key="'key-' || n", keep_until=FOREVER, detail=f"'{'x' * 1000}'")
    await eventually(lambda: api.runtime.journal.full)  # by the runtime's own pruning
    assert (await api.call("GET", "destinations/a")).json()["journal"]["full"]
    assert cause(await api.send_batch(key="second")) == (429, "journal_full")
    assert (await api.send_batch(key="first")).headers["Idempotent-Replayed"] == "true"
    assert (await api.send_batch()).status_code == 200


async def test_the_status_says_that_the_journal_is_in_memory(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "state").touch()
    status = (await (await start({})).call("GET", "destinations")).json()
    expected = {"storage": "memory", "up": True, "full": False, "lastError": None}
    assert status["journal"] == status["destinations"][0]["journal"] == expected


@pytest.mark.slow
async def test_a_look_up_gets_503_while_the_database_is_down(
    start, shared_postgresql, postgresql_url
):
    api = await start(in_postgresql(postgresql_url))
    database = postgresql_url.rpartition("/")[2]
    shared_postgresql.query(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
    sessions = f"pg_stat_activity WHERE datname = '{database}'"
    shared_postgresql.query(f"SELECT pg_terminate_backend(pid, 5000) FROM {sessions}")
    name = (await api.send_batch()).json()["id"]
    for path in ("deliveries", f"deliveries/{name}"):
        assert cause(await api.call("GET", path)) == (503, "journal_down")
    status = (await api.call("GET", "destinations")).json()["journal"]
    assert (status["storage"], status["up"]) == ("postgresql", False)
    assert "no connection" in status["lastError"]["message"]

    shared_postgresql.query(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")
    await eventually(lambda: api.runtime.journal.up)
    assert await api.ids(state="landed") == [name]
