"""The policy by which an engine is shared: among tenants by weight, and within a tenant among requests.

It only chooses, and the scheduler acts. Three things are shared:

- Room, which is slots and pages. A sequence holds the larger of its two parts. Scarce room goes to whoever holds least.
- Prefill, by fair queueing. A prompt is due when it would be done if all prompts advanced together. So a short one
  passes a long one, equal ones go in turn, and none is put off for ever.
- Decoding. Every request has a row in every step, and its further choices take turns.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from engine_worker.scheduling.owner import Owner
from engine_worker.scheduling.sequence import Sequence
from engine_worker.scheduling.step import pages_for

# A sequence's turn is this many new tokens, or an eighth of its length if that is more, to pay for its recomputation.
TURN = 1024
MOST_PASSED = 16  # chunks in a row that may go to a tenant's other prompts before its oldest has one
MUCH_SHORTER = 8  # times, for a sequence to pass one that waits for room
PLAIN_STEPS = 4  # one step in this many prefills without regard to priority
FLEX_COST = 4  # beside other work, flex work gets a quarter as much of a step


@dataclass(eq=False)
class _Tenant:
    """A tenant's flex requests make a second one."""

    is_flex: bool
    weight: float = 1
    served: float = 0  # prefill, over its weight
    clock: float = 0  # the prefill that a request would have had by now, if all had equal parts
    passed: int = 0
    held: int = 0
    requests: dict[str, "_Request"] = field(default_factory=dict)  # oldest first
    running: list[Sequence] = field(default_factory=list)


@dataclass(eq=False)
class _Request:
    name: str
    owner: Owner
    tenant: _Tenant
    arrival: int
    served: float  # the tenant's clock at its arrival, and its prefill since
    held: int = 0
    may_displace_from: int = 0  # the step from which it may end another's turn
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)


@dataclass
class _Place:
    """One sequence's."""

    request: _Request
    unfilled: int  # while it waits, the tokens that it is expected to prefill
    since: int  # the step in which it began to wait, or to run
    turn_ends: int = 0  # at this length
    decoded_in: int = 0  # the last step in which it took its turn at a row


class FairShares:
    def __init__(self, slots: int, pages: int, turn: int = TURN) -> None:
        self._slots, self._pages, self._turn = slots, pages, turn
        self._tenants: dict[tuple[str, bool], _Tenant] = {}
        self._places: dict[Sequence, _Place] = {}
        self._arrivals = count(1)
        self._newest_gone = 0  # the latest arrival among the requests that have left
        self._taking_turns = 0  # running sequences that are flex, or not their request's first
        self._clock: float = 0  # a tenant that has been away comes back as served this far
        self._step = 0

    def add(self, sequence: Sequence, unfilled: int) -> None:
        owner, name = sequence.owner, sequence.owner.request or sequence.request_id
        tenant = self._tenants.setdefault((owner.tenant, owner.is_flex), _Tenant(owner.is_flex))
        tenant.weight = owner.weight
        if name not in tenant.requests:
            tenant.requests[name] = _Request(name, owner, tenant, next(self._arrivals), tenant.clock)
        tenant.requests[name].waiting.append(sequence)
        self._places[sequence] = _Place(tenant.requests[name], unfilled, self._step)

    def start(self, sequence: Sequence) -> None:
        place = self._places[sequence]
        request, length = place.request, len(sequence.tokens)
        place.turn_ends = length + max(self._turn, length // 8)
        place.since = self._step
        self._taking_turns += request.tenant.is_flex or bool(request.running)
        request.waiting.remove(sequence)
        for party in (request, request.tenant):
            party.running.append(sequence)
            party.held += self._size(sequence)

    def stop(self, sequence: Sequence) -> None:
        """It waits again: first in line, unless it has had its turn."""
        place = self._places[sequence]
        request, place.unfilled, place.since = place.request, 0, self._step
        for party in (request, request.tenant):
            party.running.remove(sequence)
            party.held = max(0, party.held - self._size(sequence))
        self._taking_turns -= request.tenant.is_flex or bool(request.running)
        request.waiting.appendleft(sequence)
        request.may_displace_from = self._step + self._turn
        if len(sequence.tokens) >= place.turn_ends:
            request.served, place.unfilled = max(request.served, request.tenant.clock), len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        """Of one that waits."""
        request = self._places.pop(sequence).request
        request.waiting.remove(sequence)
        if not (request.waiting or request.running):
            self._newest_gone = max(self._newest_gone, request.arrival)
            del request.tenant.requests[request.name]
            if not request.tenant.requests:
                del self._tenants[request.owner.tenant, request.owner.is_flex]

    def begin_step(self, anyone_waits: bool) -> None:
        self._step += 1
        for tenant in self._tenants.values() if anyone_waits else ():
            for request in tenant.requests.values():
                request.held = sum(map(self._size, request.running))
            tenant.held = sum(request.held for request in tenant.requests.values())

    # Room

    def next_in_line(
        self, prefilling: list[Sequence], may_start: Callable[[Sequence], bool], is_scarce: bool
    ) -> list[Sequence]:
        """Each tenant's next sequence to admit. The first is that of the tenant that holds least."""
        line = []
        for tenant in sorted(self._tenants.values(), key=lambda it: (it.is_flex, it.held / it.weight, self._at(it))):
            firsts = [request.waiting[0] for request in tenant.requests.values() if request.waiting]
            firsts.sort(key=self._prefill_order(prefilling, is_scarce))
            if is_scarce:
                firsts.sort(key=lambda each: self._places[each].request.held)
            if first := next(filter(may_start, firsts), None):
                line.append(first)
        return [each for each in line if each.owner.is_flex == line[0].owner.is_flex]

    def longest_to_pass(self, blocked: Sequence) -> int:
        """The most tokens of a sequence that may start before one that does not fit.

        None passes once all that it first waited for have left, so its room comes free in the end.
        """
        since = self._places[blocked].since
        running = (each for tenant in self._tenants.values() for each in tenant.running)
        is_behind_elders = any(self._places[each].since <= since for each in running)
        return len(blocked.tokens) // MUCH_SHORTER if is_behind_elders else 0

    def victim(self) -> Sequence:
        """The sequence to preempt when the running ones need more room. The oldest of a party is the safest."""

        def claim(tenant: _Tenant) -> tuple[bool, float, int]:
            newest = self._places[tenant.running[-1]].request.arrival
            return tenant.is_flex, self._surplus(tenant.running) / tenant.weight, newest

        return self._victim_in(max((tenant for tenant in self._tenants.values() if tenant.running), key=claim))

    def displaced_by(self, sequence: Sequence) -> Sequence | None:
        """A sequence to preempt for one that does not fit. The loser keeps more than the winner gets, so none returns.

        A request that holds nothing may also end another's turn.
        """
        request, size = self._places[sequence].request, self._size(sequence)
        tenant = request.tenant
        if any(not each.is_decoding and each.scheduled < len(each.tokens) for each in request.running):
            return None  # it will share that one's pages
        victim = self.victim()
        other = self._places[victim].request.tenant
        if other is not tenant and other.is_flex >= tenant.is_flex:
            kept = (other.held - self._size(victim)) / other.weight
            if other.is_flex > tenant.is_flex or kept >= (tenant.held + size) / tenant.weight:
                return victim
        if tenant.running:
            victim = self._victim_in(tenant)
            rival = self._places[victim].request
            if rival is not request and rival.held - self._size(victim) >= request.held + size:
                return victim
        if request.running or self._step < request.may_displace_from:
            return None
        rivals = [tenant] if tenant.running else [it for it in self._tenants.values() if it.is_flex >= tenant.is_flex]
        running = (each for rival in rivals for each in rival.running)
        return next((each for each in running if len(each.tokens) >= self._places[each].turn_ends), None)

    # The step's tokens

    def first_to_prefill(self, sequences: list[Sequence], prefilling: list[Sequence]) -> Sequence:
        return min(sequences, key=self._prefill_order(prefilling))

    def charge(self, sequence: Sequence, tokens: int, prefilling: list[Sequence]) -> None:
        request = self._places[sequence].request
        tenant = request.tenant
        in_prefill = {request, *(self._places[each].request for each in prefilling)}
        tenant.clock += tokens / sum(each in in_prefill or bool(each.waiting) for each in tenant.requests.values())
        tenant.passed = 0 if request is self._oldest(tenant, in_prefill) else tenant.passed + 1
        request.served += tokens
        self._clock = self._at(tenant)
        tenant.served = self._clock + tokens / tenant.weight

    def decoders(self, ready: list[Sequence], spare: int, cost: Callable[[Sequence], int]) -> list[Sequence]:
        """Those to decode in this step. Beside other requests, the ones that take turns may cost `spare` together."""
        if not (self._taking_turns and ready):
            return ready
        if sum(len(tenant.requests) for tenant in self._tenants.values()) == 1 and not self.has_company(ready[0]):
            return ready
        by_request: dict[_Request, list[Sequence]] = {}
        for sequence in sorted(ready, key=lambda each: self._places[each].decoded_in):
            by_request.setdefault(self._places[sequence].request, []).append(sequence)
        chosen, others = [], []
        for request, sequences in by_request.items():
            stride, factor = len(request.tenant.running) / len(request.running), self.cost_factor(sequences[0])
            for number, sequence in enumerate(sequences):
                if number == 0 and factor == 1:
                    chosen.append(sequence)
                else:
                    others.append((factor, number * stride / request.tenant.weight, sequence))
        others.sort(key=lambda each: (each[0], each[1], self._places[each[2]].decoded_in))
        for factor, _, sequence in others:
            if spare <= 0:
                break
            spare -= factor * cost(sequence)
            chosen.append(sequence)
        for sequence in chosen:
            self._places[sequence].decoded_in = self._step
        return chosen

    def has_company(self, sequence: Sequence) -> bool:
        """Whether a later request has come and gone. More are then likely to come, and should not meet a long step."""
        return self._places[sequence].request.arrival < self._newest_gone

    def cost_factor(self, sequence: Sequence) -> int:
        is_guest = sequence.owner.is_flex and not all(tenant.is_flex for tenant in self._tenants.values())
        return FLEX_COST if is_guest else 1

    def _prefill_order(
        self, prefilling: list[Sequence], is_scarce: bool = False
    ) -> Callable[[Sequence], tuple[float, ...]]:
        heeds_priority = is_scarce or self._step % PLAIN_STEPS > 0
        in_prefill = {self._places[each].request for each in prefilling}
        overdue = {self._oldest(it, in_prefill) for it in self._tenants.values() if it.passed >= MOST_PASSED}

        def key(sequence: Sequence) -> tuple[float, ...]:
            place = self._places[sequence]
            request, tenant = place.request, place.request.tenant
            due = request.served + (len(sequence.tokens) - sequence.scheduled if sequence.pages else place.unfilled)
            priority = request.owner.priority if heeds_priority else 0
            return tenant.is_flex, self._at(tenant), request not in overdue, priority, due

        return key

    def _oldest(self, tenant: _Tenant, in_prefill: set[_Request]) -> _Request | None:
        """Of the requests that can only go on by prefill."""
        return next((each for each in tenant.requests.values() if each in in_prefill or not each.running), None)

    def _victim_in(self, tenant: _Tenant) -> Sequence:
        running = (request for request in tenant.requests.values() if request.running)
        return max(running, key=lambda it: (self._surplus(it.running), it.owner.priority, it.arrival)).running[-1]

    def _at(self, tenant: _Tenant) -> float:
        return max(tenant.served, self._clock)

    def _surplus(self, running: Iterable[Sequence]) -> int:
        return sum([*map(self._size, running)][1:])

    def _size(self, sequence: Sequence) -> int:
        """The larger of its shares of the slots and the pages, in units that make both whole."""
        return max(self._pages, pages_for(len(sequence.tokens)) * self._slots)
