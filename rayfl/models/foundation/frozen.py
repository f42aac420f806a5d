"""A backbone's weights, held once on each machine however many copies of the model there are."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.core.tensors import bytes_of


class FrozenWeight(nn.Parameter):
    """Copies share its memory. It travels as an array, which Ray's object store hands out without a copy."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        return memo.setdefault(id(self), FrozenWeight(self.data, requires_grad=False))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuilt, (bytes_of(self.data.cpu().contiguous()).numpy(), self.dtype, self.shape)


def _rebuilt(contents: Any, dtype: torch.dtype, shape: torch.Size) -> FrozenWeight:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return FrozenWeight(torch.from_numpy(contents).view(dtype).view(shape), requires_grad=False)


def freeze(module: nn.Module) -> None:
    """Turns every parameter into a `FrozenWeight`. Tied weights stay tied."""
    frozen: dict[Tensor, FrozenWeight] = {}
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in frozen:
                # A copy, since a file's own alignment would change the rounding of kernels.
                frozen[parameter] = FrozenWeight(parameter.detach().clone(), requires_grad=False)
                parameter.data = frozen[parameter].data  # frees the original
            setattr(layer, name, frozen[parameter])
        for name, buffer in list(layer.named_buffers(recurse=False)):
            layer.register_buffer(name, buffer, persistent=False)  # or it would be averaged as a statistic
