"""What kernels are written in: numbers, pointers, loops and conditions that emit LLVM's IR.

A kernel's Python runs once, when the kernels are built. `for i in loop(n)` becomes a loop in machine code,
and an ordinary `for` over a list is unrolled. A vector has 16 lanes on every processor, and LLVM may not
reorder or fuse arithmetic. So every processor rounds in the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

LANES = 16
INT, INT32, BYTE, FLOAT, ADDRESS = (
    ir.IntType(64),
    ir.IntType(32),
    ir.IntType(8),
    ir.FloatType(),
    ir.PointerType(),
)
VECTOR, INT_VECTOR = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
OUT_OF_BOUNDS = 1  # what a function returns then, in a build with bounds checks


_builders: list[Any] = []  # of the function that is being emitted


@contextmanager
def function_body(function: Any) -> Iterator[Any]:
    """All that is emitted meanwhile goes into `function`, which returns 0 at its end."""
    builder = ir.IRBuilder(function.append_basic_block())
    start = function.append_basic_block()
    builder.branch(start)  # the first block holds only the variables
    builder.position_at_end(start)
    _builders.append(builder)
    try:
        yield builder
        builder.ret(INT(0))
    finally:
        _builders.pop()


def _builder() -> Any:
    return _builders[-1]


def _arithmetic(
    of_floats: str, of_ints: str, is_reflected: bool = False
) -> Callable[["Value", "Number"], "Value"]:
    def emit(self: "Value", other: "Number") -> "Value":
        operands = _alike(other, self) if is_reflected else _alike(self, other)
        return Value(getattr(_builder(), of_floats if _is_float(operands[0].type) else of_ints)(*operands))

    return emit


def _comparison(symbol: str) -> Callable[["Value", "Number"], "Value"]:
    def emit(self: "Value", other: "Number") -> "Value":
        left, right = _alike(self, other)
        compare = _builder().fcmp_ordered if _is_float(left.type) else _builder().icmp_signed
        return Value(compare(symbol, left, right))

    return emit


class Value:
    """An integer, a float or a truth value; or a vector of them. Beside a vector, a number is repeated."""

    def __init__(self, emitted: Any) -> None:
        self._emitted = emitted

    @property
    def emitted(self) -> Any:
        return self._emitted

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv"), _arithmetic("", "srem")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return Value(_builder().fneg(self.emitted))

    def __invert__(self) -> "Value":
        return Value(_builder().not_(self.emitted))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `when` or `where`")

    def __getitem__(self, lane: int) -> "Value":
        return Value(_builder().extract_element(self.emitted, INT32(lane)))

    def to_float(self) -> "Value":
        return Value(_builder().sitofp(self.emitted, VECTOR if _is_vector(self.emitted.type) else FLOAT))

    def bits(self) -> "Value":
        """A vector of floats as one of integers, or the reverse."""
        emitted = self.emitted
        return Value(_builder().bitcast(emitted, INT_VECTOR if emitted.type == VECTOR else VECTOR))


Number = Value | float


class Variable(Value):
    """A value that a loop or a condition can change."""

    def __init__(self, first: Number) -> None:
        emitted = constant(first).emitted
        self._type, self._address = emitted.type, _reserve(emitted.type)
        _builder().store(emitted, self._address)

    @property
    def emitted(self) -> Any:
        return _builder().load(self._address, typ=self._type)

    def set(self, new: Number) -> None:
        _builder().store(_alike(self, new)[1], self._address)


@dataclass(frozen=True)
class Pointer:
    """To numbers in memory. `lanes` selects a vector's lanes: the others are not touched, and load as 0."""

    address: Any
    type: Any
    bounds: tuple[Any, Any] | None  # the addresses to keep between, in a build with bounds checks

    @property
    def exists(self) -> Value:
        return Value(_builder().icmp_unsigned("!=", self.address, ADDRESS(None)))

    def at(self, index: Number) -> "Pointer":
        address = _builder().gep(self.address, [constant(index).emitted], source_etype=self.type)
        return Pointer(address, self.type, self.bounds)

    def __getitem__(self, index: Number) -> Value:
        loaded = _builder().load(self._checked(index, 1), typ=self.type)
        return Value(_builder().sext(loaded, INT) if self.type == INT32 else loaded)

    def __setitem__(self, index: Number, value: Number) -> None:
        _builder().store(constant(value).emitted, self._checked(index, 1))

    def load(self, index: Number, lanes: Value | None = None, width: int = LANES) -> Value:
        """Bytes are loaded as floats. With a `width`, it gives a shorter vector of floats."""
        kind, address = (
            ir.VectorType(self.type, width),
            self._checked(index, width if lanes is None else lanes),
        )
        if lanes is None:
            loaded = _builder().load(address, typ=kind, align=1)
        else:
            mask = part_of(lanes, 0, width).emitted
            loaded = _intrinsic("masked.load", kind, [address, INT32(1), mask, kind(None)], ".p0")
        return Value(_builder().uitofp(loaded, VECTOR) if self.type == BYTE else loaded)

    def store(self, index: Number, value: Value, lanes: Value | None = None) -> None:
        emitted = value.emitted
        address = self._checked(index, emitted.type.count if lanes is None else lanes)
        if lanes is None:
            _builder().store(emitted, address, align=1)
        else:
            arguments = [emitted, address, INT32(1), lanes.emitted]
            _intrinsic("masked.store", emitted.type, arguments, ".p0", ir.VoidType())

    def prefetch(self, index: Number) -> None:
        """Ask for its cache line, without waiting. No address can fault, so none is checked."""
        arguments = [self.at(index).address, INT32(0), INT32(3), INT32(1)]  # data to read, into every cache
        _intrinsic("prefetch", ADDRESS, arguments, result=ir.VoidType())

    def _checked(self, index: Number, reach: Value | int) -> Any:
        """The address of an access to `reach` numbers, or to the lanes that `reach` selects."""
        builder, start = _builder(), self.at(index)
        if self.bounds:
            end = start.at(reach if isinstance(reach, int) else _last_lane(reach) + 1)
            low, high = self.bounds
            is_outside = builder.icmp_unsigned("<", start.address, low)
            is_outside = builder.or_(is_outside, builder.icmp_unsigned(">", end.address, high))
            touches = builder.icmp_unsigned("!=", start.address, end.address)
            with builder.if_then(builder.and_(is_outside, touches)):
                builder.ret(INT(OUT_OF_BOUNDS))
        return start.address


def loop(stop: Number, start: Number = 0, step: Number = 1) -> Iterator[Value]:
    builder, index = _builder(), Variable(start)
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    current = Value(index.emitted)
    builder.cbranch((current < stop).emitted, body, after)
    builder.position_at_end(body)
    yield current
    index.set(current + step)
    builder.branch(test)
    builder.position_at_end(after)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder().if_then(condition.emitted):
        yield


def cases(value: Value, choices: Sequence[int]) -> Iterator[int]:
    """A copy of the block for each of `choices`, in which `value` is known."""
    builder = _builder()
    after = builder.append_basic_block()
    switch = builder.switch(value.emitted, after)
    for choice in choices:
        block = builder.append_basic_block()
        switch.add_case(INT(int(choice)), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(after)
    builder.position_at_end(after)


def constant(number: Number) -> Value:
    if isinstance(number, Value):
        return number
    return Value(INT(int(number)) if isinstance(number, int) else FLOAT(number))


def vector(number: Number) -> Value:
    """The number in every lane."""
    emitted = constant(number).emitted
    if _is_vector(emitted.type):
        return Value(emitted)
    builder = _builder()
    if emitted.type == INT:
        emitted = builder.trunc(emitted, INT32)
    first = builder.insert_element(ir.VectorType(emitted.type, LANES)(None), emitted, INT32(0))
    return shuffled(Value(first), Value(first), [0] * LANES)


def lane_numbers() -> Value:
    return Value(INT_VECTOR(list(range(LANES))))


def first_lanes(count: Number) -> Value:
    return lane_numbers() < count


def shuffled(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """Lanes of the two vectors, numbered as if they were end to end."""
    numbers = ir.VectorType(INT32, len(lanes))(list(lanes))
    return Value(_builder().shuffle_vector(first.emitted, second.emitted, numbers))


def part_of(whole: Value, first: int, width: int) -> Value:
    return shuffled(whole, whole, range(first, first + width))


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    first, second = _alike(chosen, otherwise)
    if _is_vector(condition.emitted.type):
        first, second = (vector(Value(emitted)).emitted for emitted in (first, second))
    return Value(_builder().select(condition.emitted, first, second))


def smaller(first: Value, second: Number) -> Value:
    """NaN if `first` is."""
    return where(first > second, second, first)


def larger(first: Value, second: Number) -> Value:
    """NaN if `first` is."""
    return where(first < second, second, first)


def fma(first: Number, second: Number, addend: Number) -> Value:
    """first·second + addend, rounded once."""
    operands = _alike(first, second, addend)
    return Value(_intrinsic("fma", operands[0].type, operands))


def sqrt(value: Value) -> Value:
    return Value(_intrinsic("sqrt", value.emitted.type, [value.emitted]))


def absolute(value: Value) -> Value:
    return Value(_intrinsic("fabs", value.emitted.type, [value.emitted]))


def _last_lane(lanes: Value) -> Value:
    numbers = where(lanes, lane_numbers(), -1).emitted
    return Value(_builder().sext(_intrinsic("vector.reduce.smax", INT_VECTOR, [numbers], "", INT32), INT))


def _reserve(kind: Any) -> Any:
    builder = _builder()
    with builder.goto_entry_block():
        return builder.alloca(kind)


def _is_vector(kind: Any) -> bool:
    return isinstance(kind, ir.VectorType)


def _is_float(kind: Any) -> bool:
    return bool((kind.element if _is_vector(kind) else kind) == FLOAT)


def _alike(*numbers: Number) -> list[Any]:
    """The numbers in one type, which is that of the values among them."""
    kinds = [constant(number).emitted.type for number in numbers]
    if any(map(_is_float, kinds)):
        numbers = tuple(number if isinstance(number, Value) else float(number) for number in numbers)
    return [(vector if any(map(_is_vector, kinds)) else constant)(number).emitted for number in numbers]


def _intrinsic(name: str, kind: Any, arguments: list[Any], suffix: str = "", result: Any = None) -> Any:
    """Call the LLVM function of this name for numbers or vectors of type `kind`."""
    module = _builder().module
    spelt = f"v{kind.count}{kind.element.intrinsic_name}" if _is_vector(kind) else kind.intrinsic_name
    name = f"llvm.{name}.{spelt}{suffix}"
    signature = ir.FunctionType(kind if result is None else result, [argument.type for argument in arguments])
    return _builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)
