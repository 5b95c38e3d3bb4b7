from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvlane.kvstore.pool import Pool

PAGE = 4096


def chain(name, length):
    return [b"%b%d" % (name.encode(), index) for index in range(length)]


def reserve(pool, keys, pages=1):
    return pool.reserve(keys, [None, *keys[:-1]], pages * PAGE)


def save(pool, keys, pages=1):
    pool.commit(reserve(pool, keys, pages))


def test_the_least_recently_used_chain_loses_its_end_first():
    pool, old, used = Pool(8 * PAGE), chain("old", 4), chain("used", 4)
    save(pool, used)
    save(pool, old)
    pool.match(used)
    save(pool, chain("new", 3))
    assert (pool.match(old), pool.match(used)) == (1, 4)


def test_a_chain_longer_than_the_pool_keeps_its_start():
    pool, keys = Pool(4 * PAGE), chain("long", 9)
    for end in (3, 6, 9):
        pool.commit(pool.reserve(keys[end - 3 : end], [None, *keys][end - 3 : end], PAGE))
    assert pool.match(keys) == 4


def test_a_block_is_invisible_until_committed_and_a_stuck_writer_blocks_nobody():
    pool, keys = Pool(8 * PAGE), chain("a", 2)
    stuck = reserve(pool, keys)
    assert pool.match(keys) == 0 and pool.pin(keys).offsets == [None, None]
    save(pool, keys)
    pool.commit(stuck)
    assert pool.match(keys) == 2 and pool.stats().used_bytes == 2 * PAGE


def test_the_whole_pool_passes_from_one_slot_size_to_another():
    pool = Pool(24 * PAGE)
    for name, pages in [("small", 1), ("large", 8), ("odd", 3)]:
        save(pool, keys := chain(name, 24 // pages), pages)
        assert pool.match(keys) == len(keys)


def test_a_block_larger_than_the_pool_evicts_nothing():
    pool = Pool(4 * PAGE)
    save(pool, keys := chain("a", 4))
    assert reserve(pool, chain("huge", 1), 5).offsets == [None]
    assert pool.match(keys) == 4


class PoolMachine(RuleBasedStateMachine):
    """Clients that write and read a model of the pool's memory, in any order."""

    PAGES = 20
    # A model's slot size in pages, and a path through a binary tree of prompts
    prompts = st.tuples(st.sampled_from([1, 2, 5]), st.text("ab", min_size=1, max_size=5))

    def __init__(self):
        super().__init__()
        self.pool = Pool(self.PAGES * PAGE)
        self.memory = [None] * self.PAGES
        self.holds = []

    @staticmethod
    def keys(pages, path):
        return [f"{pages}{path[: end + 1]}".encode() for end in range(len(path))]

    def keep(self, hold, keys, pages, writes):
        slots = [(key, at // PAGE, pages) for key, at in zip(keys, hold.offsets, strict=True) if at is not None]
        for key, start, _ in slots if writes else ():
            assert start + pages <= self.PAGES
            self.memory[start : start + pages] = [key] * pages
        self.holds.append((hold, slots, writes))

    @rule(prompt=prompts, skipped=st.integers(0, 2))
    def begin_write(self, prompt, skipped):
        keys = self.keys(*prompt)
        hold = self.pool.reserve(keys[skipped:], [None, *keys[:-1]][skipped:], prompt[0] * PAGE - 7)
        self.keep(hold, keys[skipped:], prompt[0], writes=True)

    @rule(prompt=prompts)
    def begin_read(self, prompt):
        keys = self.keys(*prompt)
        keys = keys[: self.pool.match(keys)]
        hold = self.pool.pin(keys)
        assert None not in hold.offsets
        self.keep(hold, keys, prompt[0], writes=False)

    @precondition(lambda self: self.holds)
    @rule(index=st.integers(0, 9), dies=st.sampled_from([False, False, True]))
    def end(self, index, dies):
        hold, _, writes = self.holds.pop(index % len(self.holds))
        (self.pool.commit if writes and not dies else self.pool.release)(hold)

    @invariant()
    def every_granted_slot_has_its_own_bytes(self):
        for _, slots, _ in self.holds:
            assert all(self.memory[start : start + pages] == [key] * pages for key, start, pages in slots)

    def teardown(self):
        for hold, _, _ in self.holds:
            self.pool.release(hold)
        assert reserve(self.pool, [b"everything"], self.PAGES).offsets == [0], "a slot has leaked"


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(max_examples=200, stateful_step_count=80)
