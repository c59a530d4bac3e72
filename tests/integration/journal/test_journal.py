"""The journal's statements on both databases, through the `Journal` objects of two processes."""

import asyncio
from functools import partial

import pytest

from app.journal import counters, leases, outcomes
from app.journal.claims import Verdict
from app.journal.entries import Delivery, landed_ranges
from app.journal.group import REFUSED
from app.journal.schema import DeliveryState, Presence
from app.journal.sql import storable
from tests.support.journals import (
    PLACE,
    SENDER,
    eventually,
    finish,
    keyed,
    open_file,
    rows,
    settle,
)


@pytest.fixture
async def pair(journal_settings, start_journal):
    journals = await asyncio.gather(*(start_journal(journal_settings) for _ in range(2)))
    assert [journal.status().last_error for journal in journals] == [None, None]
    return journals


async def verdict(journal, **options):
    return (await journal.claim(keyed(journal, **options))).verdict


async def claim(journal):
    result = await journal.claim(keyed(journal))
    assert result.verdict is Verdict.WRITE
    return result.delivery


async def take_over(journal, other):
    await journal.transact(lambda t, _: leases.end_lease(t, other.lease, journal.key_life))


async def adopt(journal):
    return await journal.transact(partial(leases.adopt, place=PLACE, after=0))


async def states(journal):
    return [s for (s,) in await rows(journal, "SELECT state FROM sftpost_deliveries ORDER BY id")]


async def test_of_two_claims_at_once_one_wins(pair):
    keys = [f"key-{number}" for number in range(50)]
    orders = zip(pair, (keys, keys[::-1]), strict=True)
    claims = await asyncio.gather(*(j.claim(keyed(j, key)) for j, own in orders for key in own))
    for wanted in (Verdict.WRITE, Verdict.WAIT):
        assert sorted(c.delivery.key for c in claims if c.verdict is wanted) == sorted(keys)


async def test_a_landed_key_is_replayed_until_it_expires(pair):
    first, second = pair
    delivery = await claim(first)
    await settle(first, open_file(first, delivery))
    await finish(first, delivery)
    repeat = await second.claim(keyed(second))
    assert (repeat.verdict, repeat.delivery.id) == (Verdict.REPLAY, delivery.id)
    assert [(f.path, f.size, f.records) for f in repeat.files] == [("in/0.csv", 2**33, 10)]
    assert await verdict(second, body="other") is Verdict.OTHER_BODY

    first.key_life = -(10**6)
    delivery = (await first.claim(keyed(first, "brief"))).delivery
    await finish(first, delivery)
    assert await verdict(second, key="brief") is Verdict.UNUSED
    assert await verdict(second, key="brief") is Verdict.WRITE
    assert await states(second) == ["landed", "landed", "landing"]


async def test_a_refused_batch_leaves_no_row(pair):
    first, second = pair
    await finish(first, await claim(first), REFUSED)
    assert await states(second) == []
    assert await verdict(second, body="other") is Verdict.WRITE


async def test_a_repeat_learns_which_records_have_landed(pair):
    first, second = pair
    delivery = await claim(first)
    await settle(first, open_file(first, delivery, 0, 4))
    await settle(first, open_file(first, delivery, 4, 10), Presence.ABSENT)
    await finish(first, delivery, DeliveryState.FAILED)
    repeat = await second.claim(keyed(second))
    assert (repeat.verdict, repeat.delivery.id) == (Verdict.WRITE, delivery.id)
    assert landed_ranges(repeat.files) == [(0, 4)]
    assert await verdict(first) is Verdict.WAIT


async def test_a_process_whose_lease_has_ended_records_no_intent_and_no_outcome(pair):
    first, second = pair
    stale, old_lease = await claim(first), first.lease
    await take_over(second, first)
    await claim(second)
    open_file(first, stale).lease = old_lease
    await first.commit()
    await finish(first, stale, DeliveryState.FAILED)
    assert first.lease != old_lease
    assert await rows(second, "SELECT id FROM sftpost_files") == []
    query = "SELECT state, owner FROM sftpost_deliveries"
    assert await rows(second, query) == [("landing", second.lease)]


async def test_an_uploader_that_lost_its_lease_does_not_undo_the_settling_in_its_process(pair):
    first, second = pair
    stale = open_file(first, await claim(first))
    await first.commit()
    await take_over(second, first)
    adopted = await adopt(first)
    adopted.state, stale.released = Presence.ABSENT, True
    first.save_file(adopted)
    first.save_file(stale)
    await first.commit()
    assert await verdict(second) is Verdict.WRITE


@pytest.mark.parametrize(
    ("found", "then"), [(Presence.LANDED, Verdict.REPLAY), (Presence.ABSENT, Verdict.WRITE)]
)
async def test_an_open_intent_is_adopted_once_and_settles_its_delivery(pair, found, then):
    first, second = pair
    entry = open_file(first, await claim(first))
    await first.commit()
    assert await adopt(second) is None
    await take_over(second, first)
    assert await verdict(second) is Verdict.SETTLE
    assert await second.database.read(leases.open_intents) == [entry.intent]
    assert await second.database.read(leases.places_to_settle) == [PLACE]
    adopted = await adopt(second)
    assert (adopted.id, adopted.intent, adopted.size) == (entry.id, entry.intent, entry.size)
    assert await adopt(first) is None
    await settle(second, adopted, found)
    assert await verdict(first) is then


@pytest.mark.parametrize(("arrived", "then"), [(True, Verdict.REPLAY), (False, Verdict.WRITE)])
async def test_an_admin_decides_an_unconfirmed_file(pair, arrived, then):
    first, second = pair
    delivery = await claim(first)
    await settle(first, open_file(first, delivery), Presence.UNCONFIRMED, "fail")
    await finish(first, delivery, DeliveryState.FAILED)
    assert await states(second) == ["unconfirmed"]
    assert await verdict(second) is Verdict.ASK_ADMIN

    def decide(transaction, _):
        return outcomes.decide(transaction, delivery.id, second.key_life, arrived=arrived)

    assert await second.transact(decide)
    assert not await second.transact(decide)
    assert await verdict(first) is then


async def test_an_expired_lease_is_ended_by_another_process(journal_settings, start_journal):
    first = await start_journal(journal_settings)
    second = await start_journal(journal_settings, lease_secs=0.3)
    second.to_settle[PLACE] = asyncio.Event()
    open_file(first, Delivery(first.new_id(), SENDER, records=10))
    await first.transact(partial(leases.renew, life=-(10**6)))
    await eventually(second.to_settle[PLACE].is_set)
    assert await states(second) == ["unconfirmed"]


async def test_counters_never_repeat(pair):
    def take(journal, *args):
        return journal.transact(lambda transaction, _: counters.next_number(transaction, *args))

    async def take_many(journal):
        return [await take(journal, "partner") for _ in range(20)]

    ours, theirs = await asyncio.gather(*map(take_many, pair))
    assert sorted(ours + theirs) == list(range(1, 41))
    assert await take(pair[0], "partner", "2027-01-04") == 1
    assert await take(pair[0], "other") == 1
    assert [await take(journal, "partner", "", 2**40) for journal in pair] == [2**40, 2**40 + 1]


async def test_any_text_is_stored(pair):
    first, second = pair
    text = storable("100% 'é' \"😀\" \\u0000 \0 \udc80 :name %(name)s\n")
    first.changes.senders[SENDER] = SENDER, "partner", text
    await finish(first, Delivery(first.new_id(), SENDER, request_id="123", detail=text))
    query = "SELECT request_id, detail, token FROM sftpost_deliveries, sftpost_senders"
    assert await rows(second, query) == [("123", text, text)]
    assert await verdict(first, key=text) is Verdict.WRITE
    assert await verdict(second, key=text) is Verdict.WAIT
