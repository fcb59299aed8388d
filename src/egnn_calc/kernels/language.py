"""The small language that kernel bodies are written in.

A body is a Python function that runs once, while its target compiles. Its arithmetic on `Value`s and its indexing of
`Array`s emit instructions. Python's own `for` and `if` are therefore resolved at compile time, while `loop`, `lanes`
and `when` become control flow in the kernel. Several values at once are a numpy array of objects, so numpy's
slicing and broadcasting apply to them.

    for c in lanes(C):                      # c selects one SIMD register's worth of channels
        total = Variable(zeros(S))
        for e in loop(first, last):
            total += x[e, :, c] * w[e]      # S vectors times one number
        out[:, c] = total.value
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

FLOAT, DOUBLE, INT, INDEX = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
type Values = Any  # a Value, or a numpy array of them


class Trace(ABC):
    """The function being emitted, with all that differs between targets: `simd` for CPUs and `simt` for GPUs."""

    builder: ir.IRBuilder
    width: int  # lanes
    held: int  # those of them that one thread holds
    registers: int  # that a matrix product may plan with
    together: int = 1  # neighbouring numbers that are cheaper in one load. A CPU's arithmetic loads them for free.
    edges: int  # whose geometry is worth holding in scratch memory at once

    @abstractmethod
    def load(self, pointer: ir.Value, element: ir.Type, count: Value | None) -> Value:
        """Consecutive elements into the lanes. Lanes past the count read as one, which is safe to divide by."""

    @abstractmethod
    def store(self, array: Array, pointer: ir.Value, count: Value | None, value: ir.Value) -> None:
        """One number, or the lanes up to the count."""

    @abstractmethod
    def total(self, value: Value) -> Value: ...

    @abstractmethod
    def totals(self, vectors: Sequence[Value]) -> Value: ...

    @abstractmethod
    def scratch(self, element: ir.Type, count: int) -> ir.Value: ...

    @abstractmethod
    def fail(self) -> None:
        """End the kernel, since an index is out of range."""

    @abstractmethod
    def prefetch(self, pointer: ir.Value, first: Value | int, count: int) -> None: ...

    @abstractmethod
    def sync(self) -> None: ...

    @abstractmethod
    def spread(self, start: Value | int, stop: Value | int, step: int) -> Iterator[Value]: ...


tracing: ContextVar[Trace] = ContextVar("tracing")


def _builder() -> ir.IRBuilder:
    return tracing.get().builder


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _like(kind: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def as_type(value: Value | float, kind: ir.Type) -> ir.Value:
    """A number or a value as the given type: numbers become constants and scalars fill every lane."""
    if not isinstance(value, Value):
        return ir.Constant(kind, int(value) if isinstance(_element(kind), ir.IntType) else float(value))
    if value.ir.type == kind:
        return value.ir
    b = _builder()
    first = b.insert_element(ir.Constant(kind, None), value.ir, INT(0))
    return b.shuffle_vector(first, first, ir.Constant(_like(kind, INT), None))


def _matched(*values: Any) -> list[ir.Value]:
    kinds = [v.ir.type for v in values if isinstance(v, Value)]
    kind = max(kinds, key=lambda k: isinstance(k, ir.VectorType))
    return [as_type(v, kind) for v in values]


def intrinsic(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    b = _builder()
    return b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(result, [a.type for a in args]), name), args)


def suffix(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if not isinstance(other, Value | int | float | np.number):
            return NotImplemented
        operands = _matched(other, self) if reflected else _matched(self, other)
        if self.integer:
            return Value(getattr(_builder(), on_integers)(*operands))
        return Value(getattr(_builder(), on_floats)(*operands, flags=("contract", "nsz")))

    return method


def _comparison(sign: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        compare = _builder().icmp_signed if self.integer else _builder().fcmp_ordered
        return Value(compare(sign, *_matched(self, other)))

    return method


class Value:
    """One number, or one register of lanes. Methods are named as torch's, so one formula serves both."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.integer = isinstance(_element(value.type), ir.IntType)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", reflected=True)
    __lt__, __gt__ = _comparison("<"), _comparison(">")

    def __neg__(self) -> Value:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known at compile time: use `when` or `where`")

    def to(self, element: ir.Type) -> Value:
        """Convert to FLOAT, DOUBLE, INT or INDEX. Floats become integers by truncation."""
        b, kind, present = _builder(), _like(self.ir.type, element), _element(self.ir.type)
        if not isinstance(element, ir.IntType):
            convert = b.sitofp if self.integer else b.fpext if element == DOUBLE else b.fptrunc
        else:
            convert = b.fptosi if not self.integer else b.sext if element.width > present.width else b.trunc
        return self if present == element else Value(convert(self.ir, kind))

    def clamp(self, min: Any = None, max: Any = None) -> Value:
        """NaN becomes a bound, so a clamped value is always safe to index with."""
        low = self if min is None else where(self > min, self, min)
        return low if max is None else where(low < max, low, max)

    def equals(self, other: Value) -> Value:
        """One where two floats are equal, and zero elsewhere."""
        same = _builder().fcmp_ordered("==", *_matched(self, other))
        return Value(_builder().uitofp(same, self.ir.type))

    def sqrt(self) -> Value:
        return Value(intrinsic(f"llvm.sqrt.{suffix(self.ir.type)}", self.ir.type, self.ir))

    def exp(self) -> Value:
        """2^n · 2^rest with |rest| ≤ 1/2. It saturates at 2^±60, which keeps slow subnormal numbers away."""
        b, kind = _builder(), self.ir.type
        x = (self * math.log2(math.e)).clamp(-60, 60)
        shifted = x + 1.5 * 2**23  # rounds x to a whole number, which lands in the low bits
        rest = x - (shifted - 1.5 * 2**23)
        series: Any = math.log(2) ** 6 / 720
        for n in range(5, -1, -1):
            series = series * rest + math.log(2) ** n / math.factorial(n)
        bits = _like(kind, INT)
        exponent = b.shl(b.bitcast(shifted.ir, bits), ir.Constant(bits, 23))
        return Value(b.bitcast(b.add(b.bitcast(series.ir, bits), exponent), kind))

    def sigmoid(self) -> Value:
        return 1 / (1 + (-self).exp())

    def total(self) -> Value:
        """The sum over the lanes."""
        return tracing.get().total(self)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return Value(_builder().select(condition.ir, *_matched(a, b)))


def totals(vectors: Sequence[Value]) -> Value:
    """Lane n of the result is the total of vector n: a third of the cost of one `total` each."""
    return tracing.get().totals(vectors)


def width() -> int:
    """The number of lanes."""
    return tracing.get().width


def constant(number: float, kind: ir.Type = FLOAT) -> Value:
    return Value(as_type(number, kind))


def zeros(*shape: int) -> Values:
    """Registers with zero in every lane."""
    zero = constant(0, ir.VectorType(FLOAT, tracing.get().held))
    return np.full(shape, zero, object) if shape else zero


class Variable:
    """Values that change from one turn of a `loop` to the next."""

    def __init__(self, start: Values) -> None:
        self._slots = np.frompyfunc(lambda v: cgutils.alloca_once(_builder(), v.ir.type), 1, 1)(start)
        self.value = start

    @property
    def value(self) -> Values:
        return np.frompyfunc(lambda slot: Value(_builder().load(slot)), 1, 1)(self._slots)

    @value.setter
    def value(self, new: Values) -> None:
        np.frompyfunc(lambda v, slot: _builder().store(v.ir, slot), 2, 1)(new, self._slots)

    def __iadd__(self, change: Values) -> Variable:
        self.value = self.value + change
        return self


def loop(start: Value | int, stop: Value | int | None = None, step: int = 1) -> Iterator[Value]:
    """`range` at run time. The Python loop's body runs once, to emit the kernel's."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    with cgutils.for_range_slice(_builder(), *(as_type(n, INDEX) for n in bounds)) as (index, _):
        yield Value(index)


def spread(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
    """A `loop` over a tile's rows, whose turns are independent. A GPU takes them side by side, and waits at the end."""
    return tracing.get().spread(start, stop, step)


def sync() -> None:
    """Needed between a store and another lane's use of the same memory, since on a GPU the lanes are threads."""
    tracing.get().sync()


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """`if` at run time."""
    with _builder().if_then(condition.ir):
        yield


@dataclass(frozen=True)
class Lanes:
    """An index that selects a register's worth of consecutive elements, or only `count` of them."""

    first: Value | int
    count: Value | None = None

    def __add__(self, offset: Value | int) -> Lanes:
        return replace(self, first=self.first + offset)


def lanes(length: Value | int) -> Iterator[Lanes]:
    """Loop over an axis one register at a time. A length known at compile time must fill whole registers."""
    for first in loop(0, length, width()):
        yield Lanes(first, length - first if isinstance(length, Value) else None)


@dataclass(frozen=True)
class Array:
    """A view of memory. Indexing that leaves an axis gives a view; with `Lanes` last, or no axis left, it loads."""

    pointer: ir.Value
    element: ir.Type
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    below: Value | None = None  # for indices: loading one outside [0, below) ends the kernel
    atomic: bool = False  # other threads add to it too, so a load gives zero and a store adds

    @staticmethod
    def dense(pointer: ir.Value, element: ir.Type, shape: Sequence[Any]) -> Array:
        strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return Array(pointer, element, tuple(shape), strides)

    def reshape(self, *shape: int) -> Array:
        """Only for a view without gaps."""
        return replace(Array.dense(self.pointer, self.element, shape), atomic=self.atomic)

    def rows(self, first: Value | int, count: Value | int) -> Array:
        """`self[first : first + count]`, whose length stays known at compile time if `count` is."""
        return replace(self[first:], shape=(count, *self.shape[1:]))

    @property
    def T(self) -> Array:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def prefetch(self, first: Value | int, count: int) -> None:
        """Start to bring these elements of a view without gaps into cache. It is harmless past the array's end."""
        tracing.get().prefetch(self.pointer, first, count)

    def load(self) -> Values:
        """All the numbers of a short row."""
        return np.array([self[n] for n in range(self.shape[0])], object)

    def load_together(self) -> Values:
        """The same in one instruction, for a row without gaps that starts at a multiple of its length."""
        b, (count,) = _builder(), self.shape
        if count == 1:
            return self.load()
        row = b.load(b.bitcast(self.pointer, ir.VectorType(self.element, count).as_pointer()), align=4 * count)
        return np.array([Value(b.extract_element(row, INT(n))) for n in range(count)], object)

    def __getitem__(self, key: Any) -> Any:
        view, selected = self._view(key)
        if selected is None:
            return view if view.shape else view._load_number()
        if self.atomic:
            return zeros(*view.shape)
        return view._each(lambda pointer, _: tracing.get().load(pointer, self.element, selected.count), None)

    def __setitem__(self, key: Any, values: Values) -> None:
        (view, selected), trace = self._view(key), tracing.get()
        kind = self.element if selected is None else ir.VectorType(self.element, trace.held)

        def store(pointer: ir.Value, value: Value | float) -> None:
            narrowed = as_type(value.to(self.element) if isinstance(value, Value) else value, kind)
            trace.store(self, pointer, selected.count if selected else None, narrowed)

        view._each(store, values)

    def _view(self, key: Any) -> tuple[Array, Lanes | None]:
        parts = key if isinstance(key, tuple) else (key,)
        parts += (slice(None),) * (len(self.shape) - len(parts))
        offset, shape, strides = 0, [], []
        for part, length, stride in zip(parts, self.shape, self.strides, strict=True):
            if isinstance(part, slice):
                first = 0 if part.start is None else part.start
                shape.append((length if part.stop is None else part.stop) - first)
                strides.append(stride)
            else:
                first = part.first if isinstance(part, Lanes) else part
            offset = offset + first * stride
        pointer = _builder().gep(self.pointer, [as_type(offset, INDEX)], inbounds=True)
        view = replace(self, pointer=pointer, shape=tuple(shape), strides=tuple(strides))
        return view, parts[-1] if isinstance(parts[-1], Lanes) else None

    def _each(self, action: Callable[[ir.Value, Any], Any], values: Values) -> Values:
        if not self.shape:
            return action(self.pointer, values)
        results, values = np.empty(self.shape, object), np.broadcast_to(np.asarray(values, object), self.shape)
        for index in np.ndindex(self.shape):
            results[index] = action(self._view(index)[0].pointer, values[index])
        return results

    def _load_number(self) -> Value:
        if self.atomic:
            return constant(0, self.element)
        b = _builder()
        value = Value(b.load(self.pointer))
        if not value.integer:
            return value
        value = value.to(INDEX)
        if self.below is not None:
            with b.if_then(b.icmp_unsigned(">=", value.ir, self.below.ir), likely=False):
                tracing.get().fail()
        return value


def scratch(*shape: int, element: ir.Type = FLOAT) -> Array:
    """Uninitialised memory close to the processor: on a CPU thread's stack, or a GPU block's shared memory."""
    return Array.dense(tracing.get().scratch(element, math.prod(shape)), element, shape)
