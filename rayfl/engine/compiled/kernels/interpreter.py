"""Emits all the kernels as one module, with the function that runs programs of them.

    run(steps, count, first_slots, later_slots)

`steps` has `count` records, each with the address of a program: a count, and that many instructions. `slots`
has an address and a size in bytes for each slot. Slot 0 is at address 0, and slot 1 is set to the step's
record. The first step has slots of its own, so that it can read one copy of the weights and write another.
"""

import inspect
from functools import partial
from typing import Any

from llvmlite import ir

from rayfl.engine.compiled.kernels import (  # noqa: F401 (importing them declares their kernels)
    copies,
    descent,
    elementwise,
    formulas,
    history,
    losses,
    pooling,
    products,
    statistics,
)
from rayfl.engine.compiled.kernels.kernel import (
    CALL_STEP,
    KERNELS,
    POINTER_WORDS,
    PROGRAM,
    STEP_SLOT,
    STEP_WORDS,
    Kernel,
    Processor,
)
from rayfl.engine.compiled.kernels.language import (
    ADDRESS,
    BYTE,
    FLOAT,
    INT,
    INT32,
    Pointer,
    Value,
    Variable,
    cases,
    function_body,
    loop,
    when,
    where,
)

ENTRY = "run"
_TYPES = {
    "float32": (FLOAT, 4),
    "uint8": (BYTE, 1),
    "bool": (BYTE, 1),
    "int64": (INT, 8),
    "int32": (INT32, 4),
}


def emit_module(processor: Processor, checks_bounds: bool) -> str:
    """With `checks_bounds`, `run` stops at an access outside a buffer, and returns that kernel's number."""
    module = ir.Module()
    functions = {one.number: _emit_kernel(module, one, processor, checks_bounds) for one in KERNELS}
    run = ir.Function(module, ir.FunctionType(INT, [ADDRESS, INT, ADDRESS, ADDRESS]), ENTRY)
    run.attributes.add("nounwind")
    with function_body(run) as builder:
        steps, count, first_slots, later_slots = run.args
        for step in loop(Value(count)):
            record = _words(steps).at(step * STEP_WORDS)
            slots = _words(builder.select((record[CALL_STEP] > 0).emitted, later_slots, first_slots))
            slots[2 * STEP_SLOT] = Value(builder.ptrtoint(record.address, INT))
            program, position = _words(builder.inttoptr(record[PROGRAM].emitted, ADDRESS)), Variable(1)
            for _ in loop(program[0]):
                for number in cases(program[position], list(functions)):
                    function, words = functions[number]
                    status = builder.call(function, [program.at(position + 1).address, slots.address])
                    with when(Value(status) > 0):
                        builder.ret(INT(number))
                    position.set(position + 1 + words)
    return str(module)


def _words(address: Any) -> Pointer:
    return Pointer(address, INT, None)


def _emit_kernel(module: Any, kernel: Kernel, processor: Processor, checks_bounds: bool) -> tuple[Any, int]:
    """The function, and how many words its arguments take."""
    function = ir.Function(module, ir.FunctionType(INT, [ADDRESS, ADDRESS]), kernel.emit.__name__)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    with function_body(function) as builder:
        words, slots = map(_words, function.args)

        def pointer(own: Pointer, kind: str) -> Pointer:
            (element, width), slot, reach = _TYPES[kind], own[0], own[2]
            start = slots[2 * slot] + own[1]
            end = where(reach < 0, slots[2 * slot] + slots[2 * slot + 1], start + reach * width)
            low, high = (builder.inttoptr(address.emitted, ADDRESS) for address in (start, end))
            return Pointer(low, element, (low, high) if checks_bounds else None)

        def buffer_in(table: Pointer, index: Value) -> Pointer:
            return pointer(table.at(index * POINTER_WORDS), "float32")

        arguments: dict[str, Any] = {}
        position = 0
        for name, kind in kernel.parameters.items():
            if kind == "int":
                arguments[name], position = words[position], position + 1
                continue
            if kind == "buffers":
                table = _words(builder.inttoptr(words[position].emitted, ADDRESS))
                arguments[name], position = partial(buffer_in, table), position + 1
                continue
            arguments[name], position = pointer(words.at(position), kind), position + POINTER_WORDS
        if "processor" in inspect.signature(kernel.emit).parameters:
            arguments["processor"] = processor
        kernel.emit(**arguments)
    return function, position
