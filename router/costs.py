"""What it would cost, in seconds, to send one request to one worker."""

from msgspec import Struct, field

from ..proto.prefill import prefill_work
from .cache_model import CacheModel, depth_in
from .fleet import Group, Worker
from .history import Lineage
from .prompt import CUTS, PIECE_BYTES, Prompt
from .rates import QUICK_RETURN_S

LOAD_BOUND = 1.2  # times the worker's fair share of context tokens
SMALL_SHARE = 0.02  # of KV memory. A smaller prompt evicts too little to be held back, or to be waited for.
ALWAYS_ROOM_FOR = 4  # requests of this size. In a quiet fleet any load at all is over a fair share.


class Claims(Struct):
    """The workers whose room a waiting request wants, so that later requests may not take it."""

    by_any: set[Worker] = field(default_factory=set)
    by_newcomers: set[Worker] = field(default_factory=set)  # these hold back only other newcomers


class Need(Struct):
    """A request, and all that is known of it when a worker is chosen."""

    prompt: Prompt
    lineage: Lineage
    group: Group
    home_key: int
    tokens: int
    output_tokens: int
    avoid: tuple[Worker, ...]  # these have failed it already
    claims: Claims
    waited_s: float
    is_overdue: bool  # it may now evict active conversations, and so they take turns
    now: float

    @property
    def is_mostly_known(self) -> bool:
        """Whether over half of the prompt is a prefix that has been seen before."""
        return 2 * self.lineage.known_size > self.prompt.size

    def is_within_bound(self, worker: Worker) -> bool:
        share = worker.weight / self.group.weight_up * (self.group.context_tokens + self.tokens)
        return worker.context_tokens < max(LOAD_BOUND * share, (ALWAYS_ROOM_FOR - 0.5) * self.tokens)

    def wait_for_room_s(self, worker: Worker) -> float:
        """Zero if the request fits in the worker's KV memory beside those that are running."""
        cache, duration_s = worker.cache, worker.rates.duration_s.value + 1e-3
        # For a prompt that could never fit, the worker has a better answer than a long wait.
        if not (cache.reported_tokens and cache.running) or self.tokens > 1.2 * cache.reported_tokens:
            return 0.0
        if worker in self.claims.by_any:
            return duration_s
        overflow = cache.running_tokens + self.tokens + self.output_tokens - cache.reported_tokens
        if overflow > 0:
            overflow -= self._tokens_through(depth_in(cache.running, self.prompt.links))
        return duration_s * overflow / max(overflow, cache.running_tokens) if overflow > 0 else 0.0

    def would_evict_active(self, worker: Worker, cached_tokens: int) -> bool:
        """Whether this is a newcomer, for whom the worker would drop conversations that are about to return."""
        capacity, new_tokens = worker.cache.reported_tokens, self.tokens - cached_tokens
        if not capacity or not max(cached_tokens, SMALL_SHARE * capacity) < new_tokens < capacity:
            return False
        # A pool makes eviction cheap, and a lone client has nobody to make way for.
        if worker.pool or self.is_overdue or self.now - worker.overlapped_at > QUICK_RETURN_S:
            return False
        thinking = worker.thinking.tokens(self.now)
        is_short = worker.cache.running_tokens + thinking + new_tokens + self.output_tokens > capacity
        return (bool(thinking) and is_short) or worker in self.claims.by_newcomers

    def cached_in(self, cache: CacheModel, block_size: int) -> int:
        lineage, depth = self.lineage, depth_in(cache, self.prompt.links)
        if (parent := lineage.parent) and depth >= lineage.depth and parent.end in cache:
            tokens = parent.tokens + max(0, parent.output_tokens - 1)  # the last output token is never computed
        else:
            tokens = self._tokens_through(depth)
            if depth and depth >= lineage.depth and not parent:  # the prompts part somewhere in the next piece
                tokens += min(PIECE_BYTES[depth + 1], self.prompt.size - CUTS[depth]) / 2 * tokens / CUTS[depth]
        return int(min(tokens, self.tokens - 1)) // block_size * block_size

    def _tokens_through(self, depth: int) -> float:
        return CUTS[depth] * self.tokens / (self.prompt.size or 1)


class Cost(Struct):
    gpu_tokens: int  # expected to be found there
    pool_tokens: int  # expected to be loaded on top of those
    fits: bool
    would_evict_active: bool
    queue_s: float  # for room, and behind other prefills
    wait_s: float  # for another worker to put the prefix in the pool
    load_s: float
    prefill_s: float
    decode_s: float
    slowdown_s: float  # to other requests
    hot_prefix_credit_s: float
    total_s: float


def least_possible_s(need: Need, usual: Worker) -> float:
    """What no other worker can go under: decoding alone, at the model's ordinary speed or better."""
    return need.output_tokens * usual.rates.seconds["step"] * min(1.0, usual.slowness)


def cost_of(need: Need, worker: Worker) -> Cost:
    seconds, slowness, lineage = worker.rates.seconds, worker.slowness, need.lineage
    block_size = worker.profile.block_size
    per_work = seconds["prefill"] * slowness
    # A prefill stalls each running request, and on average one that has yet to arrive.
    stalled = worker.requests + 1

    gpu = cached = need.cached_in(worker.cache, block_size)
    evicts = need.would_evict_active(worker, gpu)
    room_s = QUICK_RETURN_S if evicts else need.wait_for_room_s(worker)
    # The longer a request has waited, the less the estimate is to be believed.
    queue = worker.queue_s(need.now) + (max(room_s, need.waited_s) if room_s else 0.0)

    wait = load = 0.0
    if worker.pool and (pooled := need.cached_in(worker.pool, block_size)) > gpu:
        if lineage.leader and lineage.leader.worker is not worker:
            wait = max(0.0, lineage.leader.ends_at - need.now - queue)
        load = (pooled - gpu) * seconds["load"] * slowness
        if not wait or wait + load < prefill_work(gpu, pooled) * per_work * (1 + stalled):
            cached = pooled
        else:
            wait = load = 0.0
    prefill = prefill_work(cached, need.tokens) * per_work

    per_context_token = need.output_tokens * seconds["context"] * slowness
    decode = need.output_tokens * seconds["step"] * slowness + per_context_token * (worker.context_tokens + need.tokens)
    slowdown = prefill * stalled + per_context_token * need.tokens * worker.requests

    credit = 0.0
    if lineage.is_hot:  # bringing it here pays for itself over the conversations to come
        shared = need.tokens * min(1.0, (lineage.known_size + PIECE_BYTES[lineage.depth + 1]) / (need.prompt.size or 1))
        credit = load + prefill_work(min(cached, shared), shared) * per_work * (1 + stalled)
    total = queue + wait + load + prefill + decode + slowdown - credit
    return Cost(gpu, cached - gpu, not room_s, evicts, queue, wait, load, prefill, decode, slowdown, credit, total)
