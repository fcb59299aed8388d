"""The CUDA target: numba's LLVM turns a body into PTX, which is cached on disk, and the driver compiles and runs it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import torch
from llvmlite import binding
from numba.core.caching import FunctionCache

from ..errors import InputError
from ..files import replacing
from . import cpu
from .simt import THREADS, Program

type Compiled = Callable[[int, Sequence[int]], None]  # (atoms, addresses and lengths)
DEVICE = "cuda"  # torch's name for the devices that these kernels run on
OLDEST = 7, 0  # compute capability; the driver compiles the same PTX for all newer ones


def serves(device: torch.device) -> bool:
    return device.type == DEVICE


def require(device: torch.device) -> None:
    """Say what is missing, before any work is done."""
    if not torch.cuda.is_available():
        cause = "finds no GPU or no driver" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"The device '{device}' cannot be used: torch {torch.__version__} {cause}. Use 'cpu'.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"The device '{device}' cannot be used: there are {torch.cuda.device_count()} GPUs.")
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < OLDEST:
        raise InputError(f"The device '{device}' cannot be used: it needs NVIDIA's compute capability 7.0 or later.")
    architectures = torch.cuda.get_arch_list()
    if not any(is_compatible(architecture, capability) for architecture in architectures):
        raise InputError(
            f"The device '{device}' cannot be used: it has compute capability {capability[0]}.{capability[1]}, and "
            f"torch {torch.__version__} has code only for {', '.join(architectures)}. Install a build of torch for it."
        )
    _driver()


def is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code for `architecture`, such as "sm_86" or "compute_90", runs at compute `capability`."""
    kind, _, version = architecture.partition("_")
    target = divmod(int(version.rstrip("af")), 10)
    if version.endswith("a"):  # architecture-specific instructions
        return target == capability
    is_forward_compatible = kind == "compute" and not version.endswith("f")
    return target <= capability and (is_forward_compatible or target[0] == capability[0])


@cache
def _machine() -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(cpu="sm_{}{}".format(*OLDEST), features="+ptx63", opt=3, codemodel="default")


def optimised(program: Program) -> binding.ModuleRef:
    module, machine = binding.parse_assembly(program.code, binding.create_context()), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return module


def ptx(program: Program) -> Program:
    return program._replace(code=_machine().emit_assembly(optimised(program)))


def cached_ptx(name: str, variant: str, program: Callable[[], Program]) -> Program:
    """It lies in the folder where numba keeps the CPU's kernels."""
    digest = hashlib.sha256(f"{variant}{llvmlite.__version__}{cpu.source_hash()}".encode()).hexdigest()[:20]
    path = None
    with suppress(RuntimeError):  # no folder is writable, so each process compiles
        path = Path(FunctionCache(ptx).cache_path, f"{name}_{digest}.ptx.json")
    if path and path.exists():
        return Program(*json.loads(path.read_text()))
    cpu.announce()
    found = ptx(program())
    if path:
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(found))
    return found


def build(name: str, variant: str, program: Callable[[], Program], device: torch.device) -> Compiled:
    """A function that queues one variant of a kernel on torch's current stream."""
    driver, (code, atoms_per_block, shared, workspace_bytes) = _driver(), cached_ptx(name, variant, program)
    with _current(device):
        module = _checked(driver.cuModuleLoadData(code.encode() + b"\0"))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, shared))

    def launch(atoms: int, numbers: Sequence[int]) -> None:
        if not atoms:
            return
        block_count = -(-atoms // atoms_per_block)
        # torch reuses freed memory only for later work on the same stream, so the workspace outlives the kernel.
        workspace = (
            torch.empty(block_count * workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
        )
        values = np.array([atoms, *numbers, 0 if workspace is None else workspace.data_ptr()], np.uint64)
        each = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)  # the driver takes their addresses
        sizes, stream = (block_count, 1, 1, THREADS, 1, 1), torch.cuda.current_stream(device)
        with _current(device):
            _checked(driver.cuLaunchKernel(function, *sizes, shared, stream.cuda_stream, each.ctypes.data, 0))

    return launch


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise InputError("GPUs need the extra `cuda`. In a clone of egnn-calc, run: pip install '.[cuda]'") from None
    _checked(driver.cuInit(0))
    return driver


def _handle(device: torch.device) -> Any:
    return _checked(_driver().cuDeviceGet(device.index))


@cache
def _context(device: torch.device) -> Any:
    """The one that torch uses."""
    return _checked(_driver().cuDevicePrimaryCtxRetain(_handle(device)))


@contextmanager
def _current(device: torch.device) -> Iterator[None]:
    """Autograd runs backward on threads of its own, which may have no context yet."""
    _checked(_driver().cuCtxPushCurrent(_context(device)))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        error = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise error(f"The CUDA driver reports {status.name}.")
    return values[0] if values else None
