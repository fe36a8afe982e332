"""Compiles functions with numba at their first call, and keeps the machine code on disk."""

import hashlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core.codegen import get_host_cpu_features
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])

# Of the fast-math flags only fused multiply-add: a NaN or an infinity must survive to be reported.
OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def _digest(folder: Path) -> str:
    """Names the stored code by every source file here and by the processor.

    numba notices a change to a function's own file only, and would keep the old code of what it calls. And
    processes that store two builds under one name at once can mix up their files.
    """
    sources = b"".join(path.read_bytes() for path in sorted(folder.rglob("[a-z]*.py")))
    return hashlib.sha256(sources + get_host_cpu_features().encode()).hexdigest()[:12]


DIGEST = _digest(Path(__file__).parent)


def compiled(function: Function, variant: str = "") -> Function:
    """For calls from Python, during which other threads run. Constants are frozen when it is compiled.

    Call each `variant` with one set of types, so that it is one build.
    """
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{variant}{DIGEST}"
    try:
        return cast(Function, numba.njit(named, cache=True, nogil=True, **OPTIONS))
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return cast(Function, numba.njit(named, nogil=True, **OPTIONS))


def compilable(function: Function) -> Function:
    """Compiled code may call it. Called from Python, it is the plain function."""
    return on_tensors(function)(function)


def on_tensors(in_torch: Callable[..., Any], **options: Any) -> Callable[[Function], Function]:
    """Compiled code gets the decorated function, and a call from Python gets `in_torch`."""

    def register(in_loops: Function) -> Function:
        def either(*arguments: Any) -> Any:
            return in_torch(*arguments)

        overload(either, jit_options=OPTIONS | options)(wraps(in_loops)(lambda *_: in_loops))
        return cast(Function, either)

    return register


def method(example: Callable[..., Any]) -> Callable[..., Any]:
    """A compilable function that calls the method of this name on its first argument, a named tuple."""

    def call(owner: Any, *arguments: Any) -> Any:
        return getattr(owner, example.__name__)(*arguments)

    # Inlined, so that numba need not count references to each array of the tuple at every call.
    @overload(call, strict=False, jit_options=OPTIONS | {"forceinline": True})
    @wraps(example)
    def choose(owner: Any, *_: Any) -> Any:
        return getattr(owner.instance_class, example.__name__)

    return call
