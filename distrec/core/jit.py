"""Compile a function with Numba and cache the result, also when the package is installed read-only."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    compiler = numba.njit(cache=True, nogil=True, error_model="numpy")
    try:
        return cast(Function, compiler(function))
    except RuntimeError:
        # Numba can write neither beside the source nor in the home directory.
        numba.config.CACHE_DIR = _create_private_cache_directory()  # type: ignore[attr-defined]
        return cast(Function, compiler(function))


def _create_private_cache_directory() -> str:
    """Return a directory that only this user can write to, because the cache contains executable code."""
    directory = os.path.join(tempfile.gettempdir(), f"distrec-numba-{os.getuid()}")
    os.makedirs(directory, mode=0o700, exist_ok=True)
    status = os.lstat(directory)
    if status.st_uid == os.getuid() and not status.st_mode & 0o077:
        return directory
    return tempfile.mkdtemp(prefix="distrec-numba-")


def _define_prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    """In a kernel, ask the CPU to load `array[index]` into its cache. An index out of bounds is harmless."""

    def generate_call(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        pointer_type, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer_type], function_type)
        # A read, into all cache levels, of data.
        builder.call(function, [builder.bitcast(address, pointer_type), int32(0), int32(3), int32(1)])

    return numba.void(array, numba.int64), generate_call


prefetch_element: Any = intrinsic(_define_prefetch)
