"""The language on a CPU: the lanes are one vector register."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llvmlite import ir

from .language import FLOAT, INDEX, INT, Array, Trace, Value, as_type, intrinsic, loop, suffix


@dataclass
class Simd(Trace):
    builder: ir.IRBuilder
    width: int
    registers: int
    edges: int = 64

    def __post_init__(self) -> None:
        self.held = self.width

    def load(self, pointer: ir.Value, element: ir.Type, count: Value | None) -> Value:
        kind = ir.VectorType(element, self.width)
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if count is None:
            return Value(self.builder.load(pointer, align=4))
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return Value(intrinsic(name, kind, pointer, INT(4), self._mask(count), as_type(1, kind)))

    def store(self, array: Array, pointer: ir.Value, count: Value | None, value: ir.Value) -> None:
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())
        if count is None:
            self.builder.store(value, pointer, align=4)
        else:
            name = f"llvm.masked.store.{suffix(value.type)}.p0"
            intrinsic(name, ir.VoidType(), value, pointer, INT(4), self._mask(count))

    def total(self, value: Value) -> Value:
        call = intrinsic(f"llvm.vector.reduce.fadd.{suffix(value.ir.type)}", FLOAT, FLOAT(0), value.ir)
        call.fastmath.add("reassoc")
        return Value(call)

    def totals(self, vectors: Sequence[Value]) -> Value:
        level, width, shuffle = list(vectors), self.width, self.builder.shuffle_vector
        evens, odds = (ir.Constant(ir.VectorType(INT, width), list(range(n, 2 * width, 2))) for n in (0, 1))
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2])
            level = [Value(shuffle(a.ir, b.ir, evens)) + Value(shuffle(a.ir, b.ir, odds)) for a, b in pairs]
        return level[0]

    def scratch(self, element: ir.Type, count: int) -> ir.Value:
        with self.builder.goto_entry_block():  # numba's own helper would zero it
            memory = self.builder.alloca(ir.ArrayType(element, count))
        memory.align = 64
        return self.builder.bitcast(memory, element.as_pointer())

    def fail(self) -> None:
        self.builder.ret(INDEX(1))

    def prefetch(self, pointer: ir.Value, first: Value | int, count: int) -> None:
        for offset in loop(first, first + count, 16):
            line = self.builder.bitcast(self.builder.gep(pointer, [offset.ir]), ir.IntType(8).as_pointer())
            intrinsic("llvm.prefetch.p0", ir.VoidType(), line, INT(0), INT(2), INT(1))

    def sync(self) -> None:
        """A register's lanes are always in step."""

    def spread(self, start: Value | int, stop: Value | int, step: int) -> Iterator[Value]:
        return loop(start, stop, step)

    def _mask(self, count: Value) -> ir.Value:
        numbers = Value(ir.Constant(ir.VectorType(INT, self.width), list(range(self.width))))
        return (numbers < count.to(INT)).ir
