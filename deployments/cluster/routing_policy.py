"""Picks the replica for a request: a compatible one, preferably with its adapter and prefix, unless much busier."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.client.engine_client import Attempt, EngineProfile

PREFIX_STEP = 64  # tokens. A shorter shared prefix does not affect routing.
REMEMBERED_PREFIXES = 4096  # for each replica
SPARE_REQUESTS = 4  # a replica is much busier once it has this many more than twice the idlest one's
UNRESPONSIVE_AFTER = 3  # routings of one attempt. Serve routes again if a replica is silent, at first after only 0.1 s.


@dataclass(frozen=True)
class Candidate:
    replica: str
    engine: EngineProfile
    load: int


class PrefixAwarePolicy:
    """Assumes that a replica's prefix cache holds the prompts that were most recently sent to it."""

    def __init__(self) -> None:
        self._sent: dict[str, OrderedDict[int, None]] = {}

    def choose(
        self,
        candidates: list[Candidate],
        model: str,
        attempt: Attempt,
        prompt: Sequence[int],
        adapter: str | None = None,
    ) -> Candidate | None:
        self._sent = {each.replica: self._sent.get(each.replica) or OrderedDict() for each in candidates}
        if not (eligible := [each for each in candidates if _may_serve(each.engine, model, attempt)]):
            return None
        least_drawbacks = min(_drawbacks(each, attempt) for each in eligible)
        best = [each for each in eligible if _drawbacks(each, attempt) == least_drawbacks]
        limit = 2 * min(each.load for each in best) + SPARE_REQUESTS
        prefixes = _prefixes(prompt, adapter)
        chosen = min(
            (each for each in best if each.load < limit),
            key=lambda each: (-self._prefixes_held(each.replica, prefixes), each.load, random.random()),
        )
        self._remember(chosen.replica, prefixes)
        attempt.replica, attempt.engine = chosen.replica, chosen.engine
        attempt.engine_count = len(eligible)
        attempt.times_routed += 1
        return chosen

    def _prefixes_held(self, replica: str, prefixes: list[int]) -> int:
        return sum(prefix in self._sent[replica] for prefix in prefixes)

    def _remember(self, replica: str, prefixes: list[int]) -> None:
        sent = self._sent[replica]
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > REMEMBERED_PREFIXES:
            sent.popitem(last=False)


def _may_serve(engine: EngineProfile, model: str, attempt: Attempt) -> bool:
    return engine.model == model and (attempt.begun_on is None or engine.weights == attempt.begun_on.weights)


def _drawbacks(candidate: Candidate, attempt: Attempt) -> tuple[int, ...]:
    """Returns reasons to avoid a replica, the most serious first, so that the smallest tuple is the best."""
    is_unresponsive = candidate.replica == attempt.replica and attempt.times_routed >= UNRESPONSIVE_AFTER
    has_other_fingerprint = (
        attempt.begun_on is not None and candidate.engine.fingerprint != attempt.begun_on.fingerprint
    )
    has_shorter_context = attempt.begun_on is not None and candidate.engine.context < attempt.begun_on.context
    # Of the replicas that have lost a shard, the one that did so longest ago is the likeliest to have replaced it.
    how_lately_lost = attempt.lost.index(candidate.replica) if candidate.replica in attempt.lost else -1
    return how_lately_lost, is_unresponsive, has_shorter_context, has_other_fingerprint


def _prefixes(prompt: Sequence[int], adapter: str | None) -> list[int]:
    """Returns a hash of each prefix whose length is a multiple of `PREFIX_STEP`. An adapter is the first prefix."""
    hashes = [hash(adapter)]
    for end in range(PREFIX_STEP, len(prompt) + 1, PREFIX_STEP):
        hashes.append(hash((hashes[-1], *prompt[end - PREFIX_STEP : end])))
    return hashes if adapter else hashes[1:]
