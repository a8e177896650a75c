"""Python runs this at start-up when this folder is on PYTHONPATH."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

# It is loaded by its path, because putting the checkout on `sys.path` would hide an installed shardserve.
spec = spec_from_file_location("tests.cudasim", Path(__file__).parent.parent / "__init__.py")
cudasim = sys.modules[spec.name] = module_from_spec(spec)
# Its imports need a parent package, but only for now: the program may have a `tests` of its own.
sys.modules["tests"] = ModuleType("tests")
spec.loader.exec_module(cudasim)
del sys.modules["tests"]
cudasim.install()
