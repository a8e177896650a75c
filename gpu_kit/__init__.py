"""An archive that checks and measures a GPU unattended. See docs/gpu-kit.md.

The modules at this level use only the standard library, so they can report whatever else fails to load.
"""
