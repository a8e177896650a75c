"""Tiny checkpoints of the newer families, with the fields and tensor names that their makers publish.

Each module here has `FAMILIES`. The reference script uses them too, so no product imports.
"""

import importlib
import pkgutil

FAMILIES = {
    name: family
    for module in pkgutil.iter_modules(__path__)
    for name, family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES.items()
}
