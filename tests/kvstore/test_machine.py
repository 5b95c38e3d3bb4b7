"""Writes, reads, evictions, expiry, purges, crashes and corruption in any order, on real files and a real index."""

import mmap
import os
import random
import time

import pytest

from kvlane.benchmarks.store_rig import contents_of
from kvlane.kvstore.cache import Cache, Purge, Reservation, Standing
from kvlane.kvstore.disk_files import DiskFiles
from kvlane.kvstore.disk_index import DiskIndex
from kvlane.kvstore.meter import Meter
from kvlane.kvstore.settings import StoreSettings
from kvlane.kvstore.spill import Spill
from kvlane.kvstore.tier import Hold
from kvlane.proto.figures import TransferFigures
from kvlane.proto.leases import Terms
from kvlane.proto.store import Run

PAGE = 4096
DRAM_PAGES = 24
DISK_PAGES = 50
QUOTA = 14 * PAGE


class Machine:
    def __init__(self, folder, seed):
        self.folder, self.chance, self.now = folder, random.Random(seed), time.time()
        policy, max_age_s = ("fixed", "adaptive", "lru", "fixed")[seed % 4], self.chance.choice([None, 3000])
        self.settings = StoreSettings(
            dram_bytes=DRAM_PAGES * PAGE, policy=policy, max_age_s=max_age_s, quotas={"b": QUOTA}
        )
        self.purged_at = 0
        self.open()

    def open(self):
        self.memory = memoryview(mmap.mmap(-1, DRAM_PAGES * PAGE))
        self.files = DiskFiles(self.folder, DISK_PAGES * PAGE)
        self.cache = cache = Cache(self.settings, self.files.regions, 1000)
        self.index = DiskIndex(self.folder, 1 << 20)
        self.index.load_into(cache, self.files.has_kept, self.now)
        self.spill = Spill(cache, 1e15, Meter(TransferFigures()))
        self.saves, self.reads, self.write = [], [], None
        self.promises = {}  # kept apart from the store's own books
        self.indexed = set(cache.disk.slots)
        evict = cache._evict
        cache._evict = lambda tier, rank, key: (self.check_eviction(tier, rank, key), evict(tier, rank, key))

    def close(self):
        self.files.close()
        self.index.close()

    def views(self, slots):
        return [self.memory[slot.offset : slot.offset + slot.size] for slot in slots]

    def prompt(self):
        """A path through a binary tree of prompts, for one tenant and one model's slot size."""
        chance = self.chance
        tenant, pages = chance.choice("aab"), chance.choice([1, 1, 2, 3])
        path = "".join(chance.choices("xxy", k=chance.randint(1, 6)))
        keys = [f"{tenant}{pages}{path[: end + 1]}".encode() for end in range(len(path))]
        ttl_s = chance.choice([None, None, 0, 30, 250, 3600])
        return keys, pages * PAGE, Terms(str(chance.randrange(50)), tenant, chance.choice(["", "s", "t"]), "", ttl_s)

    def promise(self, keys, terms, cuts_before):
        if terms.ttl_s and self.settings.policy != "lru" and self.cache.leases.report().cut == cuts_before:
            for key in keys:
                self.promises[key] = max(self.promises.get(key, 0), self.now + terms.ttl_s)

    def check_eviction(self, tier, rank, key):
        cache = self.cache
        other = cache.disk if tier is cache.dram else cache.dram
        assert not tier.slots[key].dependants
        if key in other.slots and not (other is cache.disk and key in cache.damaged):
            return
        if self.promises.pop(key, 0) > self.now:
            assert rank[0] in (Standing.LEASED, Standing.DELETED), "a promise was broken and not counted"
        if rank[0] == Standing.LEASED:
            for leaf in (slot.key for slot in tier.slots.values() if not slot.dependants):
                is_spare = leaf in other.slots and leaf not in cache.damaged
                assert cache.leases.of[leaf].until > self.now and not is_spare, "there was another way"

    def request(self):
        cache, (keys, size, terms) = self.cache, self.prompt()
        cuts = cache.leases.report().cut
        cache.use(keys, terms, self.now)
        self.promise(keys[: cache.held(keys)], terms, cuts)
        self.promote(keys[: cache.readable(keys)], size, terms)
        have = cache.in_dram(keys)
        slots = cache.dram.pin(keys[:have], hold := Hold())
        assert len(slots) == have
        self.reads.append((hold, slots))
        if have < len(keys):
            reservation = self.reserve(Run(keys[have - 1] if have else None, keys[have:], terms), size - 7)
            drafts = list(reservation.hold.drafts.values())
            for draft, view in zip(drafts, self.views(drafts), strict=True):
                view[:] = contents_of(draft.key, size)
            self.saves.append((reservation, drafts))
        while len(self.reads) > 2 or len(self.saves) > 2:
            self.end_read()
            self.end_save()

    def reserve(self, run, size):
        """As the store does: a lease is broken only once the disk can rescue nothing."""
        reservation = Reservation(size, self.now, [run])
        while self.cache.reserve(reservation, [run], False, self.now):
            self.end_write()
            self.write = self.spill.rescue(self.now)
            if not self.write:
                self.cache.reserve(reservation, [run], True, self.now)
                break
        return reservation

    def promote(self, keys, size, terms):
        cache = self.cache
        if (have := cache.in_dram(keys)) < len(keys):
            reservation = self.reserve(Run(keys[have - 1] if have else None, keys[have:], terms), size)
            if drafts := list(reservation.hold.drafts.values()):
                sources = cache.disk.pin([draft.key for draft in drafts], hold := Hold())
                good = self.files.read(sources, self.views(drafts))
                cache.damaged.update(slot.key for slot in sources[good:])
                run = Run(drafts[0].parent, [draft.key for draft in drafts[:good]], terms)
                cache.publish(reservation, run, self.now, self.now)
                cache.disk.release(hold)
            cache.dram.release(reservation.hold)

    def end_read(self):
        if self.reads:
            self.cache.dram.release(self.reads.pop(self.chance.randrange(len(self.reads)))[0])

    def end_save(self):
        if self.saves:
            reservation, _ = self.saves.pop(self.chance.randrange(len(self.saves)))
            if self.chance.random() < 0.15:  # its worker has died
                return self.cache.dram.release(reservation.hold)
            run, cuts = reservation.runs[0], self.cache.leases.report().cut
            self.cache.commit(reservation, self.now)
            if reservation.made_at > self.purged_at:
                self.promise(run.keys[: self.cache.dram.count(run.keys)], run.terms, cuts)
        return None

    def begin_write(self):
        self.end_write()
        self.write = self.spill.next(self.now)

    def end_write(self):
        if write := self.write:
            checksums, error = self.files.write(write.targets, self.views(write.sources))
            assert not error
            self.spill.finish(write, checksums[: self.chance.choice([1, None, None, None])])
        self.write = None

    def commit_index(self):
        self.index.commit(self.index.changes(self.cache))
        self.cache.unindexed.clear()
        self.indexed = set(self.cache.disk.slots)

    def pass_time(self):
        self.now += self.chance.choice([0.1, 5, 5, 40, 400])
        self.cache.advance(self.now)

    def call_tool(self):
        self.cache.leases.note_tool_call(str(self.chance.randrange(50)), self.now)

    def purge(self):
        list(self.cache.purge(Purge(self.chance.choice("ab"), self.chance.choice(["", "s", "t"])), self.now))
        for key, lease in self.cache.leases.of.items():
            if lease.ended_as == "purged":
                self.promises.pop(key, None)
        self.purged_at = self.now
        self.now += 0.01
        self.cache.advance(self.now)
        self.files.erase(self.cache.disk.holes())

    def flip_a_bit(self):
        self.damage(self.folder / f"kvlane-v1.blocks-{self.chance.randrange(4)}")

    def damage(self, path):
        with path.open("r+b") as file:
            at = self.chance.randrange(path.stat().st_size)
            byte = os.pread(file.fileno(), 1, at)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1 << self.chance.randrange(8)]), at)

    def crash(self):
        self.close()
        expected, path = self.indexed, self.chance.choice(sorted(self.folder.iterdir()))
        if harm := self.chance.choice([None, None, None, os.unlink, self.damage, lambda path: os.truncate(path, 5000)]):
            harm(path)
        self.open()
        assert self.indexed <= expected if harm else self.indexed == expected

    def check(self):
        cache = self.cache
        granted = [slot for _, slots in self.reads + self.saves for slot in slots]
        for slot in [*cache.dram.slots.values(), *granted]:
            assert self.views([slot])[0].tobytes() == contents_of(slot.key, slot.size), "a wrong byte"
        for tier in (cache.dram, cache.disk):
            assert all(slot.parent is None or slot.parent in tier.slots for slot in tier.slots.values())
        leases = list(cache.leases.by_age)
        assert sorted(key for lease in leases for key in lease.keys) == sorted({*cache.dram.slots, *cache.disk.slots})
        assert all(cache.leases.of[key] is lease for lease in leases for key in lease.keys)
        leased = cache.leases.report().leased_bytes_by_tenant
        assert sum(leased.values()) == sum(lease.bytes for lease in leases if lease.is_live)
        assert leased.get("b", 0) <= QUOTA

    def check_for_leaks(self):
        self.end_write()
        while self.reads or self.saves:
            self.end_read()
            self.end_save()
        for tenant in "ab":
            list(self.cache.purge(Purge(tenant, ""), self.now))
        self.cache.advance(self.now)
        assert self.cache.dram.used == self.cache.disk.used == 0 and not self.cache.leases.of
        assert self.reserve(Run(None, [b"all"], Terms()), DRAM_PAGES * PAGE).offsets() == [0]


STEPS = {
    Machine.request: 30,
    Machine.end_read: 15,
    Machine.end_save: 25,
    Machine.begin_write: 15,
    Machine.end_write: 5,
    Machine.commit_index: 2,
    Machine.pass_time: 6,
    Machine.call_tool: 3,
    Machine.purge: 0.5,
    Machine.flip_a_bit: 2,
    Machine.crash: 0.7,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("KVLANE_TEST_SEEDS", 16))))
def test_no_wrong_byte_no_leaked_slot_and_no_lease_broken_needlessly(seed, tmp_path):
    machine, causes = Machine(tmp_path, seed), set()
    for step in machine.chance.choices(list(STEPS), list(STEPS.values()), k=1000):
        step(machine)
        machine.check()
        causes |= machine.cache.dram.figures.evictions.keys()
    machine.check_for_leaks()
    machine.close()
    assert causes >= ({"expired"} if machine.settings.policy == "lru" else {"expired", "demoted"})
