"""Builds a kit: python -m gpu_kit.building ARCHIVE TARGET..."""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_kit.building.full_plan import FULL_PLAN
from gpu_kit.building.kit import write_archive, write_kit
from gpu_kit.building.packages import install_wheels
from gpu_kit.contents import PACKAGES

PYTHON = "3.12"

if len(sys.argv) < 3:
    sys.exit(__doc__)
logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
logging.getLogger("gpu_kit").setLevel(logging.INFO)
archive = Path(sys.argv[1])
with TemporaryDirectory() as scratch:
    install_wheels(Path(scratch, PACKAGES), PYTHON)
    write_kit(Path(scratch), FULL_PLAN, sys.argv[2:], PYTHON)
    write_archive(Path(scratch), archive)
print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")
