import asyncio
from unittest.mock import Mock

from kvlane.router.pacer import CROWD, Pacer


def test_only_fast_streams_in_a_crowd_are_held_and_they_are_flushed_unasked():
    async def scenario():
        client, crowded = Mock(), Pacer(range(CROWD))
        assert not Pacer(range(1)).holds(client, b"lone", 0.001)
        assert not crowded.holds(client, b"slow", 0.02)
        assert crowded.holds(client, b"a", 0.001) and crowded.holds(client, b"b", 0.001)
        await asyncio.sleep(0.05)
        client.write.assert_called_once_with(b"ab")

    asyncio.run(scenario())
