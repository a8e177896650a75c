"""The child process of a `SubprocessClient`. It is the Ray driver that owns the group of shards."""

import asyncio
import os
import sys
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

from deployments.launch.private_ray import prepare_driver, private_cluster, running_cluster
from deployments.settings.logs import show_logs


def any_cluster() -> AbstractContextManager[object]:
    """Joins the running cluster, or starts a private one. Import Ray only inside it."""
    prepare_driver()
    if not (address := running_cluster()):
        return private_cluster()
    import ray

    return ray.init(address=address)


def main(descriptor: int) -> None:
    show_logs()
    os.set_inheritable(descriptor, False)
    with any_cluster():
        from deployments.embedded.group_host import GroupHost  # only now, because it imports Ray

        asyncio.run(GroupHost(Connection(descriptor)).run())


if __name__ == "__main__":
    main(int(sys.argv[1]))
