"""Serve's request router for engine groups. It runs in the caller's process, and so can write to a call's `Attempt`."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.client.engine_client import Attempt, EngineProfile
from deployments.cluster.routing_policy import Candidate, PrefixAwarePolicy


class EngineRouter(RequestRouter):
    def initialize_state(self, **_: Any) -> None:
        self._policy = PrefixAwarePolicy()
        self._attempts: set[Attempt] = set()

    @property
    def max_num_routing_tasks(self) -> int:
        """One task for each request, so that a request that waits for particular weights does not block the rest."""
        return self.num_pending_requests

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True  # or Serve would ask again without a pause
        if (attempt := pending_request.kwargs.get("attempt")) is None:
            return [candidate_replicas]
        self._attempts = {each for each in self._attempts if not each.is_over} | {attempt}
        own = Counter(each.replica for each in self._attempts)
        reported = self.replica_queue_len_cache  # includes other callers' requests, but lags behind a burst of ours
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        candidates = [
            Candidate(name, EngineProfile(**each.replica_metadata), max(own[name], reported.get(each.replica_id) or 0))
            for name, each in replicas.items()
        ]
        request = pending_request.args[0] if pending_request.args else None
        prompt = request.prefix_key if request else ()
        adapter = request.adapter.digest if request and request.adapter else None
        chosen = self._policy.choose(candidates, pending_request.kwargs["model"], attempt, prompt, adapter)
        return [[replicas[chosen.replica]]] if chosen else []

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if attempt := pending_request.kwargs.get("attempt"):
            attempt.is_accepted = True
