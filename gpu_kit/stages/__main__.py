"""Runs one stage: python -m gpu_kit.stages MODULE [ARGUMENT...]"""

import sys
from importlib import import_module

from gpu_kit.contents import Contents
from gpu_kit.results import Unavailable, attempt, record

if __name__ == "__main__":  # a second rank's process imports this too
    try:
        with attempt("the stage"):
            import_module(f"gpu_kit.stages.{sys.argv[1]}").run(Contents.read(), *sys.argv[2:])
    except Unavailable as reason:
        record("skipped", reason=str(reason))
