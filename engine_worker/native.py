"""Loads the library built from `native/`, which registers its objects and functions with tvm-ffi."""

import tvm_ffi.libinfo

LIBRARY = tvm_ffi.libinfo.load_lib_module("shardserve", "shardserve_native")
