"""Decides when a deployment that has lost all its replicas will not get another. Serve itself would try for ever."""

from collections import Counter, defaultdict

MAX_FAILED_STARTS = 5


class FailedStarts:
    """Serve does not publish its count. A time limit would end a start that is slow but sound."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._replicas: dict[str, set[str]] = defaultdict(set)

    def is_hopeless(self, deployment: str, replicas: set[str], is_running: bool, message: str) -> bool:
        """Takes the deployment's present replicas, whether any of them runs, and Serve's message about it."""
        if is_running:
            self._counts[deployment] = 0
        elif "failed to start" in message and self._replicas[deployment] - replicas:
            self._counts[deployment] += 1
        self._replicas[deployment] = replicas
        return self._counts[deployment] >= MAX_FAILED_STARTS
