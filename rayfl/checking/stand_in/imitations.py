"""What PyTorch does for CUDA outside its operators' kernels, done for the stand-in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rayfl.checking.stand_in.memory import is_on_device
from rayfl.checking.stand_in.operators import KEY, library

_native: Any = torch._C
_AUTOCAST, _AUTOGRAD = f"Autocast{KEY}", f"Autograd{KEY}"
# A part of CUDA's lists.
_IN_BFLOAT16 = "conv2d", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"
_IN_FLOAT32 = "layer_norm", "group_norm", "rsqrt", "pow.Tensor_Scalar", "softmax.int", "log_softmax.int"

_everything = torch.library.Library("_", "IMPL")


def register() -> None:
    for key in (KEY, _AUTOGRAD):  # `module.to` then keeps each Parameter, and so any tied weights
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    _everything.fallback(torch.library.fallthrough_kernel, _AUTOCAST)
    for dtype, names in ((torch.bfloat16, _IN_BFLOAT16), (torch.float32, _IN_FLOAT32)):
        for name in names:
            base, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            library.impl(operator, partial(_run_in, dtype, operator), _AUTOCAST)
    for key in (KEY, _AUTOGRAD):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    _replace_method(Tensor, "__deepcopy__", _deep_copy)
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        _replace_method(kind, "forward", _as_with_cudnn)


def _replace_method(kind: type, name: str, function: Any) -> None:
    """`function` gets the old method first."""
    old = getattr(kind, name)
    setattr(kind, name, lambda *arguments, **options: function(old, *arguments, **options))


def _run_in(dtype: torch.dtype, operator: Any, /, *arguments: Any, **options: Any) -> Any:
    with _native._ExcludeDispatchKeyGuard(_native.DispatchKeySet(getattr(_native.DispatchKey, _AUTOCAST))):
        cast = (one.to(dtype) if is_on_device(one) and one.is_floating_point() else one for one in arguments)
        return operator(*cast, **options)


def _deep_copy(old: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
    """PyTorch's own way asks the device's allocator, and the stand-in has none."""
    if not is_on_device(tensor):
        return old(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _as_with_cudnn(forward: Any, layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    results = forward(layer, *arguments, **options)
    output = results[0]
    if is_on_device(output) and output.requires_grad and torch.backends.cudnn.enabled and not layer.training:
        return _NoBackward.apply(output), *results[1:]
    return results


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _plus(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` and `h` have been through their weights. The last result is a workspace, which nothing reads."""
    admit, forget, new, show = (_plus(x, x_bias) + _plus(h, h_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, x


def _gru_cell(
    x: Tensor, h: Tensor, hidden: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_keep, x_new = _plus(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _plus(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new.lerp(hidden, (x_keep + h_keep).sigmoid()), x
