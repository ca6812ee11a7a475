"""Writes LLVM code from Python: a function that is run once on `Value`s leaves behind the loop that it describes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

BOOL, BYTE, INT32, INT64 = map(ir.IntType, (1, 8, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
# Kept as its bits: LLVM's own conversion flushes subnormals on some processors, and calls a library on others.
BFLOAT16 = ir.IntType(16)

type Type = Any
type Operand = Value | float

_FLOAT_BYTES = {FLOAT16: 2, FLOAT32: 4, FLOAT64: 8}


def size_of(kind: Type) -> int:
    return _FLOAT_BYTES.get(kind) or kind.width // 8


def _shaped(kind: Type, lanes: int) -> Type:
    return ir.VectorType(kind, lanes) if lanes else kind


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = self.code.alike(*((other, self) if reflected else (self, other)))
        return Value(self.code, getattr(self.code.builder, on_floats if a.is_float else on_integers)(a.ir, b.ir))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        builder, (a, b) = self.code.builder, self.code.alike(self, other)
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value(self.code, (on_floats if a.is_float else builder.icmp_signed)(symbol, a.ir, b.ir))

    return apply


class Value:
    """A number, or a vector of `lanes` numbers. An address is an `INT64` that counts bytes."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir = code, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind: Type = value.type.element if self.lanes else value.type
        self.is_float = self.kind in _FLOAT_BYTES

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__, __rshift__ = _operator("udiv"), _operator("urem"), _operator("lshr")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return self * -1

    def to(self, kind: Type) -> "Value":
        if kind == self.kind:
            return self
        if self.kind == BFLOAT16:
            return (self.cast("zext", INT32) * 0x10000).cast("bitcast", FLOAT32).to(kind)
        if kind == BFLOAT16:
            bits = self.cast("bitcast", INT32)
            nearest_even = bits + 0x7FFF + (bits >> 16 & 1) >> 16
            return self.code.where(self != self, 0x7FC0, nearest_even).cast("trunc", kind)
        if not self.is_float:
            return self.cast("uitofp" if self.kind == BOOL else "sitofp", kind)
        if kind not in _FLOAT_BYTES:
            return self.cast("fptosi", kind)
        return self.cast("fpext" if size_of(kind) > size_of(self.kind) else "fptrunc", kind)

    def cast(self, instruction: str, kind: Type) -> "Value":
        return Value(self.code, getattr(self.code.builder, instruction)(self.ir, _shaped(kind, self.lanes)))

    def lane(self, index: "Value | int") -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.ir, self.code.value(index, INT64).ir))

    def with_lane(self, index: int, value: "Value") -> "Value":
        return Value(self.code, self.code.builder.insert_element(self.ir, value.ir, INT32(index)))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """These lanes of the two vectors, end to end."""
        chosen = ir.VectorType(INT32, len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, chosen))


class Variable:
    """Carries a value round a loop. It ends up in registers."""

    def __init__(self, first: Value) -> None:
        self._code, self._place = first.code, first.code.allocate(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._place)


class Code:
    """The body of `void kernel(begin, end, arguments)`, which does the work items from `begin` to `end`."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [INT64] * 3), "kernel")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.begin, self.end, self.arguments = (Value(self, x) for x in function.args)

    def value(self, x: Operand, kind: Type, lanes: int = 0) -> Value:
        """A Python number becomes a `kind`, and a single number fills all the lanes."""
        x = x if isinstance(x, Value) else Value(self, kind(x))
        if x.lanes or not lanes:
            return x
        one = Value(self, ir.VectorType(x.kind, 1)(ir.Undefined)).with_lane(0, x)
        return one.shuffle(one, [0] * lanes)

    def alike(self, *operands: Operand, lanes: int = 0) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        return [self.value(x, values[0].kind, max(lanes, *(x.lanes for x in values))) for x in operands]

    def indices(self, lanes: int, kind: Type = INT32) -> Value:
        return Value(self, ir.VectorType(kind, lanes)(list(range(lanes))))

    def first(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes."""
        return self.indices(lanes) < self.call("smin", self.call("smax", count, 0), lanes).cast("trunc", INT32)

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        a, b = self.alike(a, b, lanes=condition.lanes)
        return Value(self, self.builder.select(condition.ir, a.ir, b.ir))

    def call(self, name: str, *operands: Operand) -> Value:
        """One of LLVM's intrinsics whose operands and result have one type."""
        values = self.alike(*operands)
        return self._invoke(f"llvm.{name}.{_suffix(values[0].ir.type)}", values[0].ir.type, *(x.ir for x in values))

    def call_library(self, name: str, *operands: Value) -> Value:
        """A function of the C library, lane by lane."""
        values = self.alike(*operands)
        result = values[0]
        if not result.lanes:
            return self._invoke(name, result.kind, *(x.ir for x in values))
        for i in range(result.lanes):
            result = result.with_lane(i, self.call_library(name, *(x.lane(i) for x in values)))
        return result

    def call_address(self, address: Value, *operands: Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [INT64] * len(operands))
        self.builder.call(self._pointer(address, kind), [x.ir for x in operands])

    def range(self, start: "Value | int", stop: "Value | int", step: "Value | int" = 1) -> Iterator[Value]:
        """Yields once. What is written meanwhile is the loop's body."""
        counter = Variable(self.value(start, INT64))
        test = self.builder.append_basic_block()
        self.builder.branch(test)
        self.builder.position_at_end(test)
        with self.when((index := counter.value) < stop):
            yield index
            counter.value = index + step
            self.builder.branch(test)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)

    def allocate(self, kind: Type) -> Any:
        here = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        place = self.builder.alloca(kind)
        self.builder.position_at_end(here)
        return place

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on the stack."""
        place = self.allocate(ir.ArrayType(BYTE, size))
        place.align = 64
        return Value(self, self.builder.ptrtoint(place, INT64))

    def load(self, address: Value, kind: Type, lanes: int = 0, mask: Value | None = None) -> Value:
        """Lanes outside the mask are zero. A vector of addresses has one for each lane."""
        shape = _shaped(kind, lanes)
        if mask is None:
            return Value(self, self.builder.load(self._pointer(address, shape), align=1))
        pointer = self._pointer(address, kind if address.lanes else shape)
        name = f"gather.{_suffix(shape)}.v{lanes}p0" if address.lanes else f"load.{_suffix(shape)}.p0"
        return self._invoke(f"llvm.masked.{name}", shape, pointer, INT32(1), mask.ir, shape(None))

    def record(self, address: Value, length: int, kind: Type = INT64) -> list[Value]:
        return [self.load(address + i * size_of(kind), kind) for i in range(length)]

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        pointer = self._pointer(address, value.ir.type)
        if mask is None:
            self.builder.store(value.ir, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(value.ir.type)}.p0"
            self._invoke(name, ir.VoidType(), value.ir, pointer, INT32(1), mask.ir)

    def stream(self, address: Value, value: Value) -> None:
        """Stores past the caches if the address allows it, which saves reading the memory first. Needs a `fence`."""
        with self.builder.if_else((address & 15 == 0).ir) as (aligned, unaligned):
            with aligned:
                store = self.builder.store(value.ir, self._pointer(address, value.ir.type), align=16)
                store.set_metadata("nontemporal", self.module.add_metadata([INT32(1)]))
            with unaligned:
                self.store(address, value)

    def fence(self) -> None:
        self._invoke("llvm.x86.sse.sfence", ir.VoidType())

    def vectors(self, start: "Value | int", stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Yields twice: the index of each whole vector, and that of the rest with its mask."""
        rest = stop - (stop - start) % lanes
        for index in self.range(start, rest, lanes):
            yield index, None
        with self.when(rest < stop):
            yield rest, self.first(stop - rest, lanes)

    def _pointer(self, address: Value, kind: Type) -> Any:
        return self.builder.inttoptr(address.ir, _shaped(kind.as_pointer(), address.lanes))

    def _invoke(self, name: str, result: Type, *operands: Any) -> Value:
        kind = ir.FunctionType(result, [x.type for x in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, operands))


def _suffix(kind: Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
