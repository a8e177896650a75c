"""Shows this project's log lines. Ray passes an actor's on to the terminal and the dashboard."""

import logging


def show_logs() -> None:
    for package in ("deployments", "engine_worker"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO)
