"""Tells a shard that is starting from one that has stopped answering. Both are silent."""

from ray.actor import ActorHandle

from deployments.cluster.directory import ShardName


class Roster:
    """The actors that one ingress has seen at work. A shard's replacement has its name, but is another actor."""

    def __init__(self, *deployments: str) -> None:
        self.deployments = deployments  # those of its groups. The application may also have another service's.
        self._seen: dict[ShardName, ActorHandle] = {}

    def note_serving(self, name: ShardName, actor: ActorHandle) -> None:
        self._seen[name] = actor

    def is_starting(self, name: ShardName, actor: ActorHandle) -> bool:
        return name not in self._seen or self._seen[name] != actor

    def forget_all_but(self, model: str, names: set[ShardName]) -> None:
        self._seen = {name: actor for name, actor in self._seen.items() if name.model != model or name in names}
