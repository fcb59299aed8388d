"""The one door to every kernel. Kernels take raw addresses, so each declares its arguments and they are checked here.

Types, devices, shapes and contiguity are checked before a launch. Indices are checked as the kernel loads them.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from . import buffers, cpu, cuda, simt
from .language import DOUBLE, FLOAT, INT, Array, Value, tracing
from .shape import TILE, Shape, axes

ELEMENTS = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int32: INT}
type Atoms = tuple[Value, Value]  # the range of atoms that one thread works on
LIGHT, TILED = simt.Team.THREAD, simt.Team.BLOCK
GRAIN = 2048  # atoms × channels, or atoms for a light kernel: less work is not worth waking a thread for
COPIES = 512  # bytes per atom and channel; no more threads run than have room in this for their own `sums`


@dataclass(frozen=True)
class Argument:
    """`axes` names the axes: numbers, those that the shape fixes, and others, which must agree between arguments."""

    role: Literal["reads", "writes", "sums"]
    axes: str
    dtype: torch.dtype = torch.float32
    optional: bool = False  # an input that may be None
    below: str | None = None  # the axis that its numbers index
    inclusive: bool = False  # they may also point just past its end


def reads(axes: str, dtype: torch.dtype = torch.float32, optional: bool = False) -> Argument:
    return Argument("reads", axes, dtype, optional)


def indices(axes: str, into: str, inclusive: bool = False) -> Argument:
    return Argument("reads", axes, torch.int32, below=into, inclusive=inclusive)


def writes(axes: str, dtype: torch.dtype = torch.float32) -> Argument:
    """An output in which each atom has its own place."""
    return Argument("writes", axes, dtype)


def sums(axes: str, dtype: torch.dtype = torch.float32) -> Argument:
    """An output that many atoms add to. CPU threads get one each, added in a fixed order; a GPU's add atomically."""
    return Argument("sums", axes, dtype)


# For each owned atom: its first edge, the edge from which on all lie beyond the cutoff, and the end of its edges.
SPANS = indices("N 3", into="E", inclusive=True)


class Plan(NamedTuple):
    function: Any  # a `cpu.Compiled` or a `cuda.Compiled`
    on_gpu: bool
    atoms: int
    useful_threads: int
    lengths: list[int]
    outputs: list[Callable[[], torch.Tensor] | None]

    def numbers(self, tensors: list[torch.Tensor | None]) -> list[int]:
        """The addresses, then the lengths that the shape does not fix."""
        return [0 if t is None else t.data_ptr() for t in tensors] + self.lengths

    def packed(self, tensors: list[torch.Tensor | None]) -> bytes:
        numbers = self.numbers(tensors)
        return struct.pack(f"{len(numbers)}q", *numbers)


class Kernel:
    """`kernel(shape, *inputs, without=names)` returns the outputs, with None for those that it was told to omit.

    The body gets the range of atoms to work on, the shape, and each argument by name, as an `Array` or None.
    """

    def __init__(self, body: Callable[..., None], arguments: dict[str, Argument], team: simt.Team) -> None:
        self.body, self.arguments, self.team = body, arguments, team
        self.name = f"{body.__module__.rpartition('.')[2]}_{body.__name__}"
        self.inputs = {name: a for name, a in arguments.items() if a.role == "reads"}
        self.outputs = {name: a for name, a in arguments.items() if a.role != "reads"}
        self._summed = [a.role == "sums" for a in self.outputs.values()]
        self._plan = lru_cache(256)(self._make_plan)
        self._function = lru_cache(None)(self._compile)

    def __call__(self, shape: Shape, *inputs: torch.Tensor | None, without: tuple[str, ...] = ()) -> list[Any]:
        plan = self._plan(shape, without, *[t if t is None else (t.shape, t.dtype, t.device) for t in inputs])
        tensors = [t if t is None else t.contiguous() for t in inputs]
        outputs = [make and make() for make in plan.outputs]
        if plan.on_gpu:
            plan.function(plan.atoms, plan.numbers(tensors + outputs))
            return outputs
        count = min(cpu.threads(), plan.useful_threads)
        share = -(-plan.atoms // (count * TILE)) * TILE
        parts, extra = [(0, min(share, plan.atoms), plan.packed(tensors + outputs))], []
        for n in range(1, count):
            extra.append(
                [make() if make and summed else x for make, summed, x in zip(plan.outputs, self._summed, outputs)]
            )
            parts.append((n * share, min((n + 1) * share, plan.atoms), plan.packed(tensors + extra[-1])))
        if not cpu.run(plan.function, parts):
            raise IndexError(f"{self.name}: an index is out of range")
        for own in extra:
            for total, part in zip(outputs, own):
                if total is not None and part is not None and part is not total:
                    np.add(total.numpy(), part.numpy(), out=total.numpy())
        return outputs

    def _make_plan(self, shape: Shape, without: tuple[str, ...], *given: Any) -> Plan:
        shape.check()
        free: dict[str, int] = {}
        absent, device = set(without), next((found[2] for found in given if found), buffers.CPU)
        if device.type != "cpu" and not cuda.serves(device):
            raise TypeError(f"{self.name}: there is no kernel for the device {device}")
        for (name, argument), found in zip(self.inputs.items(), given, strict=True):
            if found is None and argument.optional:
                absent.add(name)
                continue
            if found is None or found[1:] != (argument.dtype, device):
                raise TypeError(f"{self.name}: {name} must be a {argument.dtype} tensor on {device}")
            for axis, length in zip(argument.axes.split(), found[0]):
                free.setdefault(axis, length)
            if len(found[0]) != len(argument.axes.split()) or found[0] != _lengths(argument, shape, free):
                raise ValueError(f"{self.name}: {name} has shape {tuple(found[0])}, which is not ({argument.axes})")
        atoms = free["N"]
        tiles = -(-atoms // TILE)
        if free.setdefault("tiles", tiles) != tiles or free.get("M", atoms) < atoms:
            raise ValueError(f"{self.name}: an argument has too few rows for {atoms} atoms")
        outputs = [
            None if name in absent else buffers.maker(_lengths(a, shape, free), a.dtype, a.role == "sums", device)
            for name, a in self.outputs.items()
        ]
        work = atoms * (1 if self.team is LIGHT else shape.channels)
        summed = (a for name, a in self.outputs.items() if a.role == "sums" and name not in absent)
        copy = sum(math.prod(_lengths(a, shape, free)) * a.dtype.itemsize for a in summed)
        threads = min(max(1, work // GRAIN), max(2, COPIES * atoms * shape.channels // max(copy, 1)))
        lengths = [free[axis] for axis in self._free_axes(shape)]
        function = self._function(shape._replace(layers=1), tuple(sorted(absent)), device)
        return Plan(function, cuda.serves(device), atoms, threads, lengths, outputs)

    def _free_axes(self, shape: Shape) -> list[str]:
        named = {axis for argument in self.arguments.values() for axis in argument.axes.split()}
        return sorted(axis for axis in named if not axis.isdigit() and axis not in axes(shape))

    def _compile(self, shape: Shape, absent: tuple[str, ...], device: torch.device) -> Any:
        if cuda.serves(device):
            return cuda.build(self.name, f"{shape}{absent}", lambda: self.program(shape, absent), device)

        def emit(first: Value, last: Value, packed: Array) -> None:
            numbers = [packed[n] for n in range(len(self.arguments) + len(self._free_axes(shape)))]
            address = tracing.get().builder.inttoptr
            self._emit(shape, absent, (first, last), numbers, lambda x, kind: address(x.ir, kind), atomic=False)

        return cpu.build(self.name, f"{shape}{absent}", emit)

    def program(self, shape: Shape, absent: tuple[str, ...]) -> simt.Program:
        """The kernel for a GPU, as LLVM's code. It needs none to be present."""
        roles = [a.role for a in (self.inputs | self.outputs).values()] + ["length"] * len(self._free_axes(shape))
        return simt.program(self.name, self.team, roles, partial(self._emit, shape, absent, atomic=True))

    def _emit(
        self,
        shape: Shape,
        absent: tuple[str, ...],
        atoms: Atoms,
        numbers: list[Value],
        address: Callable[[Value, Any], Any],
        atomic: bool,
    ) -> None:
        """`numbers` are those of `Plan.numbers`, and `address` makes a pointer of a given type from one."""
        ordered = self.inputs | self.outputs
        free = dict(zip(self._free_axes(shape), numbers[len(ordered) :]))
        arrays: dict[str, Array | None] = dict.fromkeys(absent)
        for number, (name, argument) in zip(numbers, ordered.items()):
            if name not in absent:
                element = ELEMENTS[argument.dtype]
                array = Array.dense(address(number, element.as_pointer()), element, _lengths(argument, shape, free))
                below = free[argument.below] + int(argument.inclusive) if argument.below else None
                arrays[name] = replace(array, below=below, atomic=atomic and argument.role == "sums")
        self.body(atoms, shape, **arrays)


def _lengths(argument: Argument, shape: Shape, free: dict[str, Any]) -> tuple[Any, ...]:
    known = free | axes(shape)
    return tuple(int(axis) if axis.isdigit() else known[axis] for axis in argument.axes.split())


def kernel(team: simt.Team = simt.Team.LANES, /, **arguments: Argument) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel. Pass LIGHT first for one that does little for each atom, or TILED for one that `spread`s."""
    return lambda body: Kernel(body, arguments, team)
