import asyncio
import threading

import pytest

from egowatch.errors import FencedError, UnavailableError
from egowatch.snapshots.store import Store
from egowatch.stream.service.topology import Topology


@pytest.fixture
def leased_store(tmp_path):
    with Store(tmp_path, create=True) as store:
        store.acquire_exclusive_lease()
        yield store


def test_full_channel_blocks_its_producer_and_is_emptied_by_draining(leased_store):
    async def run_scenario():
        topology, release_event, handled_items = Topology(leased_store), threading.Event(), []

        async def handle_item(item):
            await topology.call_with_retries("slow", release_event.wait)
            handled_items.append(item)

        enqueue_item = topology.add_channel("slow", handle_item, capacity=1)
        await topology.start_stages()
        await enqueue_item(0)
        await enqueue_item(1)
        blocked_enqueue = asyncio.ensure_future(enqueue_item(2))
        assert not (await asyncio.wait([blocked_enqueue], timeout=0.1))[0]
        release_event.set()
        await topology.drain_stages()
        assert handled_items == [0, 1, 2]
        assert await topology.stop_stages(60)

    asyncio.run(run_scenario())


def test_outages_and_commit_conflicts_are_retried(leased_store):
    async def run_scenario():
        topology, outage_history = Topology(leased_store), []
        errors = [FencedError("conflict"), UnavailableError("unreachable")]

        def run_step():
            outage_history.append(dict(topology.outages))
            if errors:
                raise errors.pop(0)
            return "done"

        assert await topology.call_with_retries("stage", run_step) == "done"
        assert outage_history == [{}, {}, {"stage": "unreachable"}] and not topology.outages

    asyncio.run(run_scenario())


def test_outage_longer_than_outage_timeout_fails_the_topology(leased_store):
    def run_step():
        raise UnavailableError("unreachable")

    async def run_scenario():
        topology = Topology(leased_store, outage_timeout=0.05)
        topology.add_stage("stage", run_step)
        await topology.start_stages()
        with pytest.raises(UnavailableError):
            await topology.failure
        await topology.stop_stages(60)

    asyncio.run(run_scenario())
