"""Runs a command on the simulator: python -m tests.cudasim COMMAND [ARGUMENT...]"""

import os
import sys

from tests.cudasim import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
