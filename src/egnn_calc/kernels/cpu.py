"""The CPU target: numba compiles a body for this processor and caches it on disk, and threads share the atoms."""

import ctypes
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .language import INDEX, Array, Value, tracing
from .simd import Simd

type Compiled = Callable[[int, int, bytes], int]  # (first atom, last atom, packed arguments) -> status
type Emitter = Callable[[Value, Value, Array], None]  # emits the body, given those three

log = logging.getLogger("egnn_calc")
_emitter: ContextVar[Emitter] = ContextVar("emitter")
_threads: ContextVar[int | None] = ContextVar("threads", default=None)
_compiling, _forked = threading.Lock(), threading.Event()
_compiled: dict[str, Any] = {}  # keeps the machine code alive


def processor() -> tuple[str, str, str]:
    """The system, processor and features that numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


def _registers() -> tuple[int, int]:
    """The lanes of a vector register, and the number of registers."""
    system, _, features = processor()
    if "+avx512f" in features:
        return 16, 32
    if "+avx" in features:
        return 8, 16
    return 4, 16 if system.startswith("x86") else 32


@cache
def announce() -> None:
    log.warning("Compiling egnn-calc's kernels for this processor. This takes some seconds, and is cached.")


@intrinsic
def _body(_: Any, first: Any, last: Any, arguments: Any) -> Any:
    def lower(context: Any, caller: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        announce()
        function = ir.Function(caller.module, ir.FunctionType(INDEX, [v.type for v in values]), "body")
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        token = tracing.set(Simd(builder, *_registers()))
        try:
            begin, end, packed = function.args
            _emitter.get()(Value(begin), Value(end), Array.dense(packed, INDEX, [1]))
        finally:
            tracing.reset(token)
        builder.ret(INDEX(0))
        return caller.call(function, values)

    return types.int64(first, last, arguments), lower


@cache
def source_hash() -> str:
    """numba would notice a change to this file alone."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def build(name: str, variant: str, emitter: Emitter) -> Compiled:
    """Machine code for one variant of a kernel, from numba's cache if it is there."""

    def entry(first: int, last: int, arguments: Any) -> int:
        return _body(first, last, arguments)

    # numba names its cache files after the function. With one file per variant and processor, processes that start
    # together can only overwrite a file with its equal.
    signature = (types.int64, types.int64, types.CPointer(types.int64)), types.int64
    with _compiling:
        digest = hashlib.sha256(f"{variant}{processor()}{source_hash()}".encode()).hexdigest()[:20]
        entry.__qualname__ = key = f"{name}_{digest}"
        if key not in _compiled:
            function = CFunc(entry, signature, {}, {})
            with suppress(RuntimeError):  # no folder is writable, so each process compiles
                function.enable_caching()
            _emitter.set(emitter)
            function.compile()
            _compiled[key] = function
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
    return prototype(_compiled[key].address)


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Run the kernels of this context on `count` threads. None follows torch's count."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


def threads() -> int:
    return _threads.get() or torch.get_num_threads()


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """For small matrices, on which torch gains nothing from threads, while its idle ones spin against the kernels'."""
    before = torch.get_num_threads()
    with using_threads(threads()):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def safe_after_fork() -> AbstractContextManager[None]:
    """In a forked child, torch hangs in the thread pool that its parent started."""
    return torch_on_one_thread() if _forked.is_set() else nullcontext()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="egnn-calc")  # started only as they are needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_forked.set)


def run(function: Compiled, parts: Sequence[tuple[int, int, bytes]]) -> bool:
    """Run each part on its own thread, and say whether all succeeded. ctypes releases the interpreter's lock."""
    others = [_pool().submit(function, *part) for part in parts[1:]]
    try:
        status = function(*parts[0])
    finally:  # even on Ctrl-C, the arrays must outlive the threads that write to them
        statuses = [other.result() for other in others]
    return not status and not any(statuses)
