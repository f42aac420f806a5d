"""Formulas over whole models have PyTorch's bits."""

import operator
import random

import numpy as np
import pytest
import torch

from rayfl.core.flat_layout import layout_of
from rayfl.engine.compiled.formula_plans import FormulaPlans, tensor_slot
from rayfl.engine.compiled.kernels.formulas import CHUNK, Action, evaluate
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import slot
from rayfl.engine.compiled.slots import ProgramError
from rayfl.engine.formulas import Arithmetic, WholeModel
from tests.support import assert_same_bits

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ONE_ROW = np.zeros(1, np.int64)


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_that_share_their_parts(seed, bounds_checks):
    draw = random.Random(seed)
    sizes = {"any": draw.randint(1, 5 * CHUNK), "chunks": 2 * CHUNK, "short": draw.randint(1, 15)}
    torch.manual_seed(seed)
    inputs = [WholeModel("weight"), WholeModel("received", "a"), WholeModel("sum", "a", back=1)]
    values = {model: {name: torch.rand(size) + 1 for name, size in sizes.items()} for model in inputs}
    for _ in range(8):
        symbol, left = draw.choice("+-*/"), draw.choice(list(values))
        right = draw.choice([*values, draw.uniform(1, 2)])
        found = {
            n: OPERATORS[symbol](values[left][n], values[right][n] if right in values else right)
            for n in sizes
        }
        if all(tensor.isfinite().all() for tensor in found.values()):
            values[Arithmetic(symbol, left, right)] = found
    results = {WholeModel("sum", str(place)): draw.choice(list(values)) for place in range(4)}

    outputs = {model: {name: torch.zeros(size) for name, size in sizes.items()} for model in results}
    models = outputs | {model: values[model] for model in inputs}
    bound = {tensor_slot(model, name): t for model, tensors in models.items() for name, t in tensors.items()}
    plan, chunks = FormulaPlans(sizes).plan(results, (layout_of({}), layout_of({})))
    plan.run((1,), bound | {"chunks": chunks, "rows": ONE_ROW})
    for model, expression in results.items():
        assert_same_bits(outputs[model], values[expression])


@pytest.mark.parametrize(("size", "moves"), [(2 * CHUNK - 1, True), (CHUNK - 1, False)])
def test_each_buffer_of_a_list_is_checked(size, moves):
    def emit(passes):
        actions = np.array([(Action.LOAD, True), (Action.STORE, moves)])
        operands = [slot("x", 2 * CHUNK), slot("out", size)]
        passes.emit(evaluate, actions=actions, operands=operands, length=2 * CHUNK)

    with pytest.raises(ProgramError, match="operands of evaluate needs"):
        Plan({}, emit).run((1,), {"rows": ONE_ROW})
