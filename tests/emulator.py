"""Stand-ins for a GPU, so that its code runs where there is none.

`simt` runs the very LLVM code that becomes PTX, with a coroutine for each thread of a block. `device`
turns torch's meta device into one whose tensors hold data, do not mix with the host's, and can be recorded in graphs.
"""

import ctypes
import re
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import vesin
from greenlet import getcurrent, greenlet
from llvmlite import binding
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from egnn_calc.kernels import core, cpu, cuda, geometry, launch, moments, readout, update
from egnn_calc.kernels.simt import THREADS, WIDTH

GPU = torch.device("meta")
INT, FLOAT = ctypes.c_int32, ctypes.c_float
GUARD_LENGTH = 1 << 15
shared = np.empty(1 << 16, np.float32)


class Thread(greenlet):
    """It runs alone until its next barrier, which is the order in which a missing barrier does the most harm."""

    def __init__(self, run, block, number, team):
        super().__init__(run)
        self.block, self.number, self.team = block, number, team
        self.waiting, self.offered, self.turn = None, [0.0, 0.0], 0

    def wait(self, barrier):
        self.waiting = barrier
        self.parent.switch()

    def shuffle(self, mask, value, distance, _):
        self.offered = [value, self.offered[0]]
        self.turn += 1
        self.wait(mask & 0xFFFFFFFF)
        other = self.team[self.number ^ distance]
        return other.offered[other.turn - self.turn]  # it may be one shuffle ahead


def run_block(function, block):
    threads = []
    threads += [Thread(function, block, number, threads) for number in range(THREADS)]
    while True:
        ready = [thread for thread in threads if not thread.dead and thread.waiting is None]
        for thread in ready[:: (-1) ** block]:
            thread.switch()
        if all(thread.dead for thread in threads):
            return
        teams = [("all", threads)] + [(0xFFFF << (n & WIDTH), threads[n : n + WIDTH]) for n in range(0, THREADS, WIDTH)]
        met = [thread for barrier, team in teams if all(t.waiting == barrier for t in team) for thread in team]
        assert met, "the threads wait at different barriers"
        for thread in met:
            thread.waiting = None


INTRINSICS = {
    "read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(INT)(lambda: getcurrent().number),
    "read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(INT)(lambda: getcurrent().block),
    "bar.warp.sync": ctypes.CFUNCTYPE(None, INT)(lambda mask: getcurrent().wait(mask & 0xFFFFFFFF)),
    "barrier.cta.sync.all": ctypes.CFUNCTYPE(None, INT)(lambda _: getcurrent().wait("all")),
    "shfl.sync.bfly.f32": ctypes.CFUNCTYPE(FLOAT, INT, FLOAT, INT, INT)(lambda *given: getcurrent().shuffle(*given)),
}


@cache
def engine():
    for name, function in INTRINSICS.items():
        binding.add_symbol(f"emulated.{name}", ctypes.cast(function, ctypes.c_void_p).value)
    binding.add_symbol("shared", shared.ctypes.data)
    return []  # keeps the machine code alive


def simt(name, variant, program, device):
    """In place of `cuda.build`."""
    program, alive = program(), engine()
    code = str(cuda.optimised(program)).replace("llvm.nvvm.", "emulated.").replace("ptx_kernel ", "")
    add = r'(?:tail )?call void asm sideeffect "red\.global\.add.*?"\(i64 (\S+), (\w+) (\S+)\).*'
    atomic = "%p{0} = inttoptr i64 {1} to ptr\n%s{0} = atomicrmw fadd ptr %p{0}, {2} {3} monotonic"
    code = re.sub(add, lambda found: atomic.format(found.start(), *found.groups()), code)
    module = binding.parse_assembly(re.sub(r"target (triple|datalayout).*", "", code))
    machine = binding.Target.from_default_triple().create_target_machine(opt=1)
    alive.append(binding.create_mcjit_compiler(module, machine))
    alive[-1].finalize_object()
    address = alive[-1].get_function_address(name)

    def run(atoms, numbers):
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(numbers)))(address)
        block_count = -(-atoms // program.atoms)
        workspace = np.full(block_count * program.workspace_bytes // 4 + GUARD_LENGTH, np.nan, np.float32)
        for block in range(block_count):
            shared[:] = np.nan
            run_block(lambda: function(atoms, *numbers, workspace.ctypes.data), block)
            assert np.isnan(shared[program.shared // 4 :]).all(), "it used more shared memory than it asked for"
        assert np.isnan(workspace[-GUARD_LENGTH:]).all(), "the kernel wrote beyond its workspace"

    return run


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=GPU, **layout)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("a tensor of the pretended device was used outside it")

    def __getitem__(self, key):  # for the meta device, torch would drop the numbers in lists and arrays
        parts = key if isinstance(key, tuple) else (key,)
        return super().__getitem__(tuple(self.new_tensor(x, torch.int64) if isinstance(x, list) else x for x in parts))

    def new_tensor(self, numbers, dtype=None):
        return torch.tensor(numbers, dtype=dtype or self.dtype).to(GPU)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        assert force, "a tensor on a device is not a numpy array"
        return self.detach().cpu().numpy()


class Device(TorchDispatchMode):
    recording = None  # the steps of the graph that is being recorded
    recordings = replays = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there = [isinstance(x, OnDevice) for x in tensors]
        stays = kwargs["device"] == GPU if kwargs.get("device") else any(there[:1] if name == "copy_" else there)
        if not stays and not any(there):
            return function(*args, **kwargs)
        mixed = any(x.dim() for x, on in zip(tensors, there) if not on)
        assert not mixed or name in ("copy_", "_to_copy"), f"{name} mixes the host's tensors with the device's"
        waits = name in ("_local_scalar_dense", "nonzero", "repeat_interleave", "_unique2", "bincount")
        assert self.recording is None or not (mixed or waits or not stays), f"{name} cannot be recorded"
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        inner, options = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
        results = function(*inner, **options)
        if name.startswith(("empty", "new_empty")) and results.is_floating_point():
            results.fill_(np.nan)
        if self.recording is not None:
            self.recording.append(lambda: self.again(function(*inner, **options), results))
        if function._schema.is_mutable:
            return args[0]
        return tree_map(lambda x: OnDevice(x) if stays and isinstance(x, torch.Tensor) else x, results)

    @staticmethod
    def again(new, old):
        for x, into in zip(tree_leaves(new), tree_leaves(old)):
            if x.data_ptr() != into.data_ptr():
                into.copy_(x)


@contextmanager
def device(monkeypatch, threads):
    """With `threads`, kernels run under `simt`. Without, the CPU's stand in, which are a thousand times faster."""
    mode, compile_for = Device(), launch.Kernel._compile

    def compiled(kernel, shape, absent, where):
        function = compile_for(kernel, shape, absent, where if threads else torch.device("cpu"))
        if where != GPU:
            return compile_for(kernel, shape, absent, where)

        def run(atoms, numbers):
            if mode.recording is not None:
                mode.recording.append(lambda: run(atoms, numbers))
            assert not (function(atoms, numbers) if threads else function(0, atoms, np.array(numbers).tobytes()))

        return run

    class Graph(list):
        def replay(self):
            mode.replays += 1
            for step in self:
                step()

    @contextmanager
    def record(graph, **_):
        mode.recording, mode.recordings = graph, mode.recordings + 1
        try:
            yield
        finally:
            mode.recording = None

    def search(self, points, box, *rest, compute=vesin.NeighborList.compute, **options):
        if not isinstance(points, OnDevice):
            return compute(self, points, box, *rest, **options)
        return [OnDevice(x) for x in compute(self, points.held, box.held, *rest, **options)]

    monkeypatch.setattr(cuda, "DEVICE", GPU.type)
    monkeypatch.setattr(cuda, "require", lambda _: None)
    monkeypatch.setattr(cuda, "build", simt)
    monkeypatch.setattr(vesin.NeighborList, "compute", search)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", record)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    for kernel in kernels():
        monkeypatch.setattr(kernel, "_function", cache(lambda *key, kernel=kernel: compiled(kernel, *key)))
        monkeypatch.setattr(kernel, "_plan", cache(kernel._make_plan))
    with mode, cpu.using_threads(1):
        yield mode


def kernels():
    modules = core, geometry, moments, readout, update
    return [x for module in modules for x in vars(module).values() if isinstance(x, launch.Kernel)]
