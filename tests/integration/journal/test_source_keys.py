"""A source's key stays until the source releases it, on both databases."""

from app.journal.claims import Verdict
from app.journal.destination import DestinationJournal
from app.journal.pruning import Pruner
from app.journal.schema import DeliveryState
from tests.support.journals import rows


async def test_a_source_key_is_no_clients_and_ends_only_when_released(
    journal_settings, start_journal
):
    bounds = {"keyHours": 0, "keepDays": 0}
    journal = await start_journal({**journal_settings, "journal": bounds})
    own = DestinationJournal(journal, "out", ())
    delivery = (await journal.claim(own.new_source_delivery("key"))).delivery
    assert (await journal.claim(own.new_delivery(None, None, b"key"))).verdict is Verdict.WRITE
    delivery.state = DeliveryState.LANDED
    delivery.ended = delivery.keep_until = journal.now()
    journal.save(delivery)
    await journal.commit()
    await Pruner(journal, {}).prune()
    assert (await journal.claim(own.new_source_delivery("key"))).verdict is Verdict.REPLAY

    own.release_source_key("key")
    await journal.commit()
    await Pruner(journal, {}).prune()
    assert await rows(journal, "SELECT state FROM sftpost_deliveries") == [("landing",)]


async def test_a_claim_on_a_source_key_ends_its_earlier_owner(journal_settings, start_journal):
    for _ in range(2):
        journal = await start_journal(journal_settings)
        claim = await journal.claim(DestinationJournal(journal, "out", ()).new_source_delivery("k"))
        assert claim.verdict is Verdict.WRITE
    assert await rows(journal, "SELECT id FROM sftpost_leases") == [(journal.lease,)]
