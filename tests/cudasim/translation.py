"""Rewrites the few parts of CUDA C++ that device/kernel.h cannot define away."""

import re
from functools import lru_cache

from tests.cudasim.ptx import translate_asm

_KERNEL = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\((?P<threads>\d+)[^)]*\)\s*)?(?P<name>\w+)'
    r"(?P<parameters>\([^)]*\))\s*(?P<opening>[;{])"
)
_SHARED = re.compile(
    r"(?P<dynamic>extern\s+)?__shared__\s+(?:(?:alignas|__align__)\(\d+\)\s+)?"
    r"(?P<type>[\w ]+?)\s+(?P<name>\w+)(?P<sizes>(?:\[[^\]]*\])*);"
)
_ENTRY = """
static const unsigned shared_arrays[] = {{{sizes}}};
using Entry = cudasim::Entry<kernel>;
extern "C" __attribute__((visibility("default"))) const cudasim::Kernel cudasim_kernel{{
    Entry::run_thread, Entry::parameters, shared_arrays, {threads}}};
"""


def kernel_as_cpp(source, name):
    """One kernel with the module's helpers. Its name is left out, so that equal kernels are compiled once."""
    helpers, kernels = _split_module(source)
    threads, definition = kernels[name]
    sizes = []

    def declare(array):
        if array["dynamic"]:
            return f"auto* {array['name']} = ({array['type']}*)cudasim::shared_array(cudasim::kDynamicShared);"
        sizes.append(f"sizeof({array['type']}{array['sizes']})")
        pointer = f"({array['type']}(*){array['sizes']})" if array["sizes"] else f"({array['type']}*)"
        return f"auto& {array['name']} = *{pointer}cudasim::shared_array({len(sizes) - 1});"

    text = _SHARED.sub(declare, translate_asm(f"{helpers}\nstatic void kernel{definition}"))
    return '#include "kernel.h"\n' + text + _ENTRY.format(sizes=", ".join([*sizes, "0"]), threads=threads)


@lru_cache(maxsize=8)
def _split_module(source):
    """All that is not a kernel, and each kernel's most threads and its definition from the parameters on."""
    source = re.sub(r"^ *#include\b.*", "", source, flags=re.MULTILINE)
    helpers, kernels, position = [], {}, 0
    while kernel := _KERNEL.search(source, position):
        helpers.append(source[position : kernel.start()].strip())
        position = kernel.end()
        if kernel["opening"] == "{":
            position = _end_of_block(source, position)
            kernels[kernel["name"]] = kernel["threads"] or 1024, source[kernel.start("parameters") : position]
    return "\n".join(filter(None, [*helpers, source[position:].strip()])), kernels


def _end_of_block(source, position):
    depth = 1
    for brace in re.compile(r"[{}]").finditer(source, position):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise ValueError("a kernel does not end")
