"""Chooses a GPU's kernels as the experiment asks, and steers around those that cannot do what rayfl needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rayfl.engine.choice import EngineSettings


@contextmanager
def gpu_kernels(engine: EngineSettings) -> Iterator[None]:
    """It gives the caller's settings back afterwards."""
    allows_tf32, exact = engine.precision == "tf32", engine.deterministic
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:

        def change(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # PyTorch has two ways to choose the precision, and `cudnn.flags` raises if they disagree.
        kinds = matmul, cudnn.conv, cudnn.rnn
        for kind in kinds:
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        for owner in (matmul, cudnn):
            with suppress(RuntimeError):  # the caller has made them disagree already
                if owner.allow_tf32 != allows_tf32:
                    change(owner, "allow_tf32", allows_tf32)
        for kind in kinds:
            kind.fp32_precision = "tf32" if allows_tf32 else "ieee"

        change(cudnn, "benchmark", not exact)
        change(cudnn, "deterministic", exact)
        change(torch.utils.deterministic, "fill_uninitialized_memory", False)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(exact)
        if exact:
            native: Any = torch._C._nn
            change(native, "adaptive_avg_pool2d", partial(_adaptive_average, native.adaptive_avg_pool2d))
        yield


def _adaptive_average(native: Any, x: Any, size: int | Sequence[int]) -> Any:
    """CUDA's own kernel has no deterministic backward pass, unless the result is one pixel."""
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if not isinstance(x, Tensor) or x.is_cpu or sides == (1, 1):
        return native(x, size)
    (height, width), (rows, columns) = x.shape[-2:], sides
    if height % rows == 0 and width % columns == 0:
        return functional.avg_pool2d(x, (height // rows, width // columns))
    return _windows(height, rows, x.dtype, x.device) @ x @ _windows(width, columns, x.dtype, x.device).T


@cache
def _windows(length: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Row i averages the pixels from floor(i·length / count) up to ceil((i + 1)·length / count)."""
    pixels, windows = torch.arange(length, device=device), torch.arange(count, device=device)[:, None]
    inside = (pixels >= windows * length // count) & (pixels * count < (windows + 1) * length)
    return (inside / inside.sum(1, keepdim=True)).to(dtype)


@contextmanager
def recurrent_layers_guarded() -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in evaluation mode, so that runs without cuDNN."""
    cudnn: Any = torch.backends.cudnn
    turned_off: list[nn.Module] = []

    def before(layer: nn.Module, *_: object) -> None:
        if isinstance(layer, nn.RNNBase) and not layer.training and torch.is_grad_enabled() and cudnn.enabled:
            cudnn.enabled = False
            turned_off.append(layer)

    def after(layer: nn.Module, *_: object) -> None:
        if layer in turned_off:
            cudnn.enabled = True
            turned_off.clear()

    with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
        yield
