"""Python runs this at start-up when this folder is on PYTHONPATH."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# It is loaded by its path, because putting the checkout on `sys.path` would hide an installed shardserve.
spec = spec_from_file_location("tests.cudasim", Path(__file__).parent.parent / "__init__.py")
cudasim = sys.modules[spec.name] = module_from_spec(spec)
spec.loader.exec_module(cudasim)
cudasim.install()
