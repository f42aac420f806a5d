import math

import torch

from tests.algorithms.support import ByHand
from tests.support import assert_close, assert_same_bits


def test_only_a_bit_for_each_fixed_weight_travels():
    hand = ByHand("fedpm")
    matrices = [name for name, weight in hand.initial.items() if weight.dim() > 1]
    final, concluded = hand.play(2), hand.concluded()
    count = sum(hand.initial[name].numel() for name in matrices)
    assert hand.run.log[0]["bytes_up"] == 3 * math.ceil(count / 8)
    for name, first in hand.initial.items():
        if name not in matrices:
            assert_same_bits(final[name], first)
            continue
        fixed = first.sign() * math.e / math.sqrt(first.shape[1])
        p = final[name] / fixed
        assert_close(p, ((3 * p).round() / 3).clamp(0.01, 0.99))
        assert_close(concluded[name], torch.where(p > 0.5, fixed, 0))
