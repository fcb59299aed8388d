"""The language on a GPU: the lanes are threads, and scratch is shared memory, or global memory once that is full.

A value in lanes is a vector of one number here, so bodies and formulas cannot tell the difference. Every thread of a
team computes the values that are not in lanes for itself.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from llvmlite import ir

from .language import FLOAT, INDEX, INT, Array, Trace, Value, as_type, intrinsic, loop, tracing, when, where
from .shape import TILE

BYTE, GLOBAL, SHARED = ir.IntType(8), 1, 3  # the last two are address spaces
THREADS, WIDTH = 128, 16  # of a block, and of the lanes
MAX_SHARED_BYTES = 64 * 1024  # per block; every GPU from compute capability 7.0 on has this much


class Team(Enum):
    """The threads that run a body together."""

    THREAD = 1  # on one atom
    LANES = WIDTH  # on one atom
    BLOCK = WIDTH * TILE  # on one tile of atoms


class Program(NamedTuple):
    code: str  # its arguments are the number of atoms, `Plan.numbers`, and the workspace's address
    atoms: int  # of each block
    shared: int  # bytes
    workspace_bytes: int  # of global memory per block, for scratch arrays beyond MAX_SHARED_BYTES


class Simt(Trace):
    held, registers, together, edges = 1, 4, 4, WIDTH

    def __init__(self, builder: ir.IRBuilder, team: Team, atom_count: Value, workspace: Value) -> None:
        self.builder, self.team, self.width = builder, team, min(team.value, WIDTH)
        self.shared, self._spreading = 0, False
        self.atoms_per_block = TILE if team is Team.BLOCK else THREADS // team.value
        self.workspace_bytes = 0
        self._atom_count = atom_count
        self._workspace = workspace

    def enter(self) -> Value:
        """Find this thread's place. Returns its team's first atom."""
        thread, block = (
            Value(intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}.x", INT)).to(INDEX) for name in ("tid", "ctaid")
        )
        self._block = block
        self._row = thread / self.width  # which set of lanes in the block
        self._lane = thread - self._row * self.width
        self._mask = self.builder.shl(INT(0xFFFF), self.builder.and_(thread.to(INT).ir, INT(WIDTH)))
        self._memory = ir.GlobalVariable(self.builder.module, ir.ArrayType(BYTE, 0), "shared", addrspace=SHARED)
        self._memory.align = 16
        return block * self.atoms_per_block + (0 if self.team is Team.BLOCK else self._row)

    def load(self, pointer: ir.Value, element: ir.Type, count: Value | None) -> Value:
        lane = self._lane if count is None else where(self._lane < count, self._lane, 0)
        value = Value(self.builder.load(self.builder.gep(pointer, [lane.ir], inbounds=True)))
        return self._in_lanes(value if count is None else where(self._lane < count, value, 1))

    def store(self, array: Array, pointer: ir.Value, count: Value | None, value: ir.Value) -> None:
        if self.team is Team.BLOCK and not self._spreading:
            raise TypeError("a TILED kernel may store only inside `spread`")
        if count is not None:
            with when(self._lane < count):
                return self.store(array, pointer, None, value)
        b = self.builder
        if isinstance(value.type, ir.VectorType):
            pointer, value = b.gep(pointer, [self._lane.ir], inbounds=True), b.extract_element(value, INT(0))
        elif array.atomic and self.width > 1:
            raise TypeError("only a LIGHT kernel may add single numbers to a sum")
        if array.atomic:  # LLVM's own atomics become a loop, since the hardware's flush subnormal numbers
            letter = "f" if value.type == FLOAT else "d"
            kind = ir.FunctionType(ir.VoidType(), [INDEX, value.type])
            address = b.ptrtoint(b.addrspacecast(pointer, BYTE.as_pointer(GLOBAL)), INDEX)
            b.asm(kind, f"red.global.add.{value.type.intrinsic_name} [$0], $1;", f"l,{letter}", [address, value], True)
        else:
            b.store(value, pointer)

    def total(self, value: Value) -> Value:
        for distance in self._distances():
            value += self._from_lane(value, distance)
        return Value(self.builder.extract_element(value.ir, INT(0)))

    def totals(self, vectors: Sequence[Value]) -> Value:
        level = list(vectors)
        for distance in self._distances():
            upper = Value(self.builder.and_(self._lane.ir, INDEX(distance))) > 0
            pairs = zip(level[::2], level[1::2])
            level = [where(upper, b, a) + self._from_lane(where(upper, a, b), distance) for a, b in pairs]
        return level[0]

    def scratch(self, element: ir.Type, count: int) -> ir.Value:
        size, b = -(-count // 4) * 16, self.builder  # its elements have four bytes
        block_bytes = size * (THREADS // self.team.value)
        offset = 0 if self.team is Team.BLOCK else self._row * size
        if self.shared + block_bytes <= MAX_SHARED_BYTES:
            memory = self._memory
            offset += self.shared
            self.shared += block_bytes
        else:
            memory = self._workspace.ir
            block_count = (self._atom_count + (self.atoms_per_block - 1)) / self.atoms_per_block
            offset += block_count * self.workspace_bytes + self._block * block_bytes
            self.workspace_bytes += block_bytes
        start = b.gep(b.addrspacecast(memory, BYTE.as_pointer()), [as_type(offset, INDEX)], inbounds=True)
        return b.bitcast(start, element.as_pointer())

    def fail(self) -> None:
        intrinsic("llvm.trap", ir.VoidType())
        self.builder.unreachable()

    def prefetch(self, pointer: ir.Value, first: Value | int, count: int) -> None:
        """Other warps hide the wait."""

    def sync(self) -> None:
        if self.width > 1:
            intrinsic("llvm.nvvm.bar.warp.sync", ir.VoidType(), self._mask)

    def spread(self, start: Value | int, stop: Value | int, step: int) -> Iterator[Value]:
        if self.team is not Team.BLOCK or self._spreading:
            raise TypeError("`spread` needs a TILED kernel, and does not nest")
        self._spreading = True
        yield from loop(start + self._row * step, stop, TILE * step)
        self._spreading = False
        intrinsic("llvm.nvvm.barrier.cta.sync.all", ir.VoidType(), INT(0))

    def _in_lanes(self, number: Value) -> Value:
        return Value(as_type(number, ir.VectorType(number.ir.type, 1)))

    def _distances(self) -> list[int]:
        return [1 << n for n in range(self.width.bit_length() - 1)]

    def _from_lane(self, value: Value, distance: int) -> Value:
        """What the lane with this lane's number xor `distance` holds."""
        own = self.builder.extract_element(value.ir, INT(0))
        other = intrinsic("llvm.nvvm.shfl.sync.bfly.f32", FLOAT, self._mask, own, INT(distance), INT(31))
        return self._in_lanes(Value(other))


def program(name: str, team: Team, roles: Sequence[str], emit: Callable[..., None]) -> Program:
    """`roles` says of each argument whether it is a "length", or what the kernel does with the array."""
    kinds = [INDEX, *(INDEX if role == "length" else BYTE.as_pointer(GLOBAL) for role in [*roles, "workspace"])]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), name)
    function.calling_convention = "ptx_kernel"
    atoms, *numbers, workspace = map(Value, function.args)
    for number, role in zip(numbers, roles):
        if role == "reads":  # on an output, it would let loads move across the barriers
            number.ir.add_attribute("noalias")
    builder = ir.IRBuilder(function.append_basic_block())
    trace = Simt(builder, team, atoms, workspace)
    token = tracing.set(trace)
    try:
        first = trace.enter()
        with when(first < atoms):
            last = (first + TILE).clamp(max=atoms) if team is Team.BLOCK else first + 1
            emit((first, last), numbers, lambda number, kind: builder.addrspacecast(number.ir, kind))
    finally:
        tracing.reset(token)
    builder.ret_void()
    return Program(str(function.module), trace.atoms_per_block, trace.shared, trace.workspace_bytes)
