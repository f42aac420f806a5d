"""Gives the stand-in each of the CPU's operators: it checks the arguments, and runs the CPU's kernel."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rayfl.checking.stand_in.counts import note
from rayfl.checking.stand_in.generators import drawing_on_device, is_cpu_generator
from rayfl.checking.stand_in.memory import AS_ON_THE_CPU, cpu_twin, device_twin, is_on_device

KEY = "PrivateUse1"
MIXED_DEVICES = "Expected all tensors to be on the same device"
WRONG_GENERATOR = "Expected a generator of the device, but found the CPU's"

_native: Any = torch._C
# These choose a kernel by the device's name, so the CPU has none registered.
_CHOOSING = {"convolution", "convolution_backward", "native_group_norm", "native_layer_norm"}
_NO_LAUNCH = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
# The host has to read a value, or the size of the result.
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READ_BACK |= {"_unique2", "unique_dim", "unique_consecutive"}
_TAKE_A_CPU_NUMBER = {"where", "fill_", "masked_fill_", "index_fill_", "_index_put_impl_"}
# As the documentation of torch.use_deterministic_algorithms lists them for CUDA.
_NONDETERMINISTIC = (
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "adaptive_max_pool2d_backward"),
    *("avg_pool3d_backward", "fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
    *("upsample_trilinear3d_backward", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward"),
    *("max_unpool2d", "max_unpool3d", "nll_loss2d_forward", "_ctc_loss_backward", "histc", "put_"),
)

library = torch.library.Library("aten", "IMPL")


def register() -> None:
    has_kernel = _native._dispatch_has_kernel_for_dispatch_key
    for full_name in _native._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or not (name in _CHOOSING or has_kernel(full_name, "CPU")):
            continue
        if has_kernel(full_name, "CompositeImplicitAutograd") or has_kernel(full_name, KEY):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if operator.is_view or name in ("set_", "is_set_to"):  # these never touch the numbers
            library.impl(operator, partial(operator.redispatch, AS_ON_THE_CPU), KEY)
        else:
            library.impl(operator, partial(_run, operator), KEY)
    library.impl("copy_", _copy, KEY)


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    ends = target, torch.as_tensor(source)
    if target.numel():
        stays = all(map(is_on_device, ends))
        note(launches=stays, copies=not stays)
    with _native._AutoDispatchBelowADInplaceOrView():  # or the target's version would rise twice
        into, out_of = (cpu_twin(end) if is_on_device(end) else end for end in ends)
        into.copy_(out_of)
    return target


def _run(operator: Any, /, *arguments: Any, **options: Any) -> Any:
    call = _OperatorCall(operator)
    if call.name in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{call.name} does not have a deterministic implementation, as on CUDA")
    if call.name in ("index", "_index_put_impl_") and not is_on_device(arguments[0]):
        raise RuntimeError(f"{MIXED_DEVICES}, but a tensor on the CPU is indexed by one on the device")
    parameters = {parameter.name: parameter for parameter in operator._schema.arguments}
    pairs = list(zip(parameters.values(), arguments, strict=False))
    on_cpu = [call.for_the_cpu(parameter, value) for parameter, value in pairs]
    options = {name: call.for_the_cpu(parameters[name], value) for name, value in options.items()}
    # PyTorch hands over a number that it had wrapped in a tensor as a plain one, for another overload.
    has_number = any(str(p.type) == "Tensor" and isinstance(value, int | float) for p, value in pairs)
    with drawing_on_device() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = (operator.overloadpacket if has_number else operator)(*on_cpu, **options)

    launches = sum(arguments[-1]) if call.name == "convolution_backward" else call.name not in _NO_LAUNCH
    note(launches, copies=call.name in _READ_BACK or operator is torch.ops.aten.repeat_interleave.Tensor)
    call.follow_resizing()
    return call.for_the_device(result)


class _OperatorCall:
    """Carries one call's arguments to the CPU, and its results back."""

    def __init__(self, operator: Any) -> None:
        self.name: str = operator.overloadpacket.__name__
        self._takes_numbers = torch.Tag.pointwise in operator.tags or self.name in _TAKE_A_CPU_NUMBER
        self._twins: dict[int, Tensor] = {}  # by the identity of the device's tensor
        self._originals: dict[int, tuple[Tensor, int]] = {}  # by that of the twin, with its first address

    def for_the_cpu(self, parameter: Any, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.for_the_cpu(parameter, member) for member in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if is_cpu_generator(value):
            raise RuntimeError(f"{WRONG_GENERATOR}, in {self.name}")
        if not isinstance(value, Tensor):
            return value
        if parameter.name == "indices" and self.name in ("index", "_index_put_impl_"):
            # CUDA uploads indices, and has to count the true entries of a mask.
            note(copies=not is_on_device(value) or value.dtype == torch.bool)
        elif not is_on_device(value) and not self._counts_as_number(parameter, value):
            shown = f"{parameter.name}, of the shape {tuple(value.shape)},"
            raise RuntimeError(f"{MIXED_DEVICES}, but in {self.name} the argument {shown} is on the CPU")
        if not is_on_device(value):
            return value.detach()
        if id(value) not in self._twins:
            twin = self._twins[id(value)] = cpu_twin(value)
            self._originals[id(twin)] = value, twin.untyped_storage().data_ptr()
        return self._twins[id(value)]

    def follow_resizing(self) -> None:
        """An operator may have given its `out` another shape, or other memory."""
        for twin in self._twins.values():
            original, address = self._originals[id(twin)]
            if twin.shape != original.shape or twin.untyped_storage().data_ptr() != address:
                device_twin(twin, into=original)

    def for_the_device(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            members = map(self.for_the_device, result)
            return list(members) if isinstance(result, list) else tuple(members)
        if not isinstance(result, Tensor):
            return result
        return self._originals[id(result)][0] if id(result) in self._originals else device_twin(result)

    def _counts_as_number(self, parameter: Any, value: Tensor) -> bool:
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        is_refused = self.name.startswith("addc") and parameter.name != "tensor2"
        return self._takes_numbers and not (value.dim() or is_written or is_refused)
