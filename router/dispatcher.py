"""Places requests on workers, and holds them back while that would overfill a worker's KV memory. No I/O.

Past that point vLLM preempts requests and evicts the prefixes of the next turns, which loses more than waiting does.
"""

import math
from collections.abc import Callable
from itertools import islice

from msgspec import Struct

from .apis import ApiError
from .costs import Need
from .fair_queue import FairQueue
from .fleet import Fleet, Worker
from .history import History
from .placement import Placement
from .policies import Choice, Policy
from .prompt import Prompt
from .usage import Usage

MAX_WAITING = 4096
LOOK_AHEAD = 16  # waiting requests that are tried each time room appears


class Job(Struct, eq=False):
    tenant: str
    model: str | None
    prompt: Prompt
    session: int | None = None
    streams: bool = False
    output_limit: int | None = None
    avoid: tuple[Worker, ...] = ()
    submitted_at: float = 0.0
    outcome: Placement | ApiError | None = None  # of a wait in the queue
    wake: Callable[[], object] | None = None  # called when there is one

    def end_wait(self, outcome: Placement | ApiError) -> None:
        self.outcome = outcome
        if self.wake:
            self.wake()


class Dispatcher:
    def __init__(self, fleet: Fleet, policy: Policy, queue_timeout_s: float) -> None:
        self._fleet = fleet
        self._policy = policy
        self._queue_timeout_s = queue_timeout_s
        self._history = History()
        self._queues: dict[str | None, FairQueue[Job]] = {}  # by model, so a busy one does not hold up the others
        self._awaited: set[Worker] = set()  # a waiting request wants their room, so later ones may not take it

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def consider(self, job: Job, now: float) -> tuple[Need, Choice]:
        """Where the job would go. Changes nothing."""
        group, prompt = self._fleet.group_for(job.model), job.prompt
        if job.avoid and not self.has_untried(job):
            raise ApiError(502, "Every worker for this model has failed the request.")
        lineage, rates = self._history.recognise(prompt, now), group.up[0].rates
        tokens = prompt.size * rates.tokens_per_byte
        if last := lineage.last:  # the shared part has been counted by a worker
            tokens += lineage.known_size * (last.tokens / (last.size or 1) - rates.tokens_per_byte)
        home_key = job.session or (prompt.end if lineage.shares_opening else prompt.opening)
        output_tokens = round(min(rates.output_tokens.value, job.output_limit or math.inf))
        waited_s = now - job.submitted_at if job.submitted_at else 0.0
        need = Need(prompt, lineage, group, home_key, max(1, round(tokens)), output_tokens, job.avoid, waited_s, now)
        return need, self._policy(need)

    def has_untried(self, job: Job) -> bool:
        try:
            return any(worker not in job.avoid for worker in self._fleet.group_for(job.model).up)
        except ApiError:
            return False

    def submit(self, job: Job, now: float) -> Placement | None:
        """None if the job has joined the queue; its `outcome` may be set before this returns."""
        job.submitted_at, job.outcome = now, None
        need, choice = self.consider(job, now)
        if job.model not in self._queues and self._has_room(choice):
            return self._place(job, need, choice)
        queue = self._queues.setdefault(job.model, FairQueue())
        queue.push(job, job.tenant, need.tokens)
        if self.waiting > MAX_WAITING:
            longest = max(self._queues.values(), key=len)
            self._refuse(longest.last, self._overloaded())
        self._serve_queues(now)
        return None

    def withdraw(self, job: Job, served: bool = False) -> None:
        if (queue := self._queues.get(job.model)) and job in queue:
            queue.remove(job, served)
            if not queue:
                del self._queues[job.model]
            if not self._queues:
                self._awaited.clear()

    def finish(self, placement: Placement, now: float, usage: Usage | None, succeeded: bool) -> None:
        placement.finish(now, usage, succeeded)
        if self._queues:
            self._serve_queues(now)

    def tick(self, now: float) -> None:
        """Call a few times a second: for deadlines, and for room that has come with a change of workers."""
        self._serve_queues(now)
        for job in [job for queue in self._queues.values() for job in queue]:
            if now - job.submitted_at >= self._queue_timeout_s:
                self._refuse(job, self._overloaded())

    def _has_room(self, choice: Choice) -> bool:
        return choice.costs[choice.worker].fits and choice.worker not in self._awaited

    def _serve_queues(self, now: float) -> None:
        self._awaited.clear()
        for queue in sorted(self._queues.values(), key=lambda queue: next(iter(queue)).submitted_at):
            passed_over = 0
            while passed_over < LOOK_AHEAD and (job := next(islice(queue, passed_over, None), None)):
                try:
                    need, choice = self.consider(job, now)
                except ApiError as error:
                    self._refuse(job, error)
                    continue
                if self._has_room(choice):
                    self.withdraw(job, served=True)
                    job.end_wait(self._place(job, need, choice))
                else:
                    self._awaited.add(choice.worker)
                    passed_over = LOOK_AHEAD if self._awaited.issuperset(need.group.up) else passed_over + 1

    def _place(self, job: Job, need: Need, choice: Choice) -> Placement:
        placement = Placement(need, choice, job.streams)
        self._history.record(job.prompt, need.lineage, placement.visit)
        return placement

    def _refuse(self, job: Job, error: ApiError) -> None:
        self.withdraw(job)
        job.end_wait(error)

    def _overloaded(self) -> ApiError:
        delay = min(max(math.ceil(self._queue_timeout_s / 4), 1), 30)
        return ApiError(429, f"All workers are full. Try again in {delay} s, or add workers.", retry_after_s=delay)
