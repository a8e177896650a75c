"""Shows this project's log lines. Ray forwards an actor's lines to the terminal and the dashboard."""

import logging
import sys


def show_logs() -> None:
    for package in ("deployments", "engine_worker", "opentelemetry"):
        logger = logging.getLogger(package)
        # In a Serve replica, `sys.stderr` may be a wrapper that buffers a thousand lines and prints none.
        logger.handlers = [logging.StreamHandler(sys.__stderr__)]
        logger.propagate = False
        logger.setLevel(logging.INFO)
