"""What the rest of a user's application needs, which a service's groups must leave free."""

from dataclasses import dataclass
from typing import Any, Self

GROUP_DEPLOYMENT = "EngineGroup"  # Serve adds _1, _2 and so on to a name that the application already has


@dataclass(frozen=True)
class Neighbours:
    groups: int  # the most that may run, this one included
    cpus: float  # the most that the replicas of the other deployments may reserve

    @classmethod
    def among(cls, deployments: dict[str, dict[str, Any]]) -> Self:
        """Takes Serve's details of every deployment of the application."""
        groups = sum(_most_replicas(each) for name, each in deployments.items() if name.startswith(GROUP_DEPLOYMENT))
        cpus = sum(_most_replicas(each) * each["required_resources"].get("CPU", 0) for each in deployments.values())
        return cls(groups, cpus)


def _most_replicas(deployment: dict[str, Any]) -> int:
    config = deployment["deployment_config"]
    return scaling["max_replicas"] if (scaling := config.get("autoscaling_config")) else config["num_replicas"]
