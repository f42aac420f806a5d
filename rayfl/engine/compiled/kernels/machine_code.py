"""Turns the kernels into machine code for one kind of processor, with the LLVM that llvmlite carries."""

from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import binding

from rayfl.engine.compiled.kernels.interpreter import emit_module
from rayfl.engine.compiled.kernels.kernel import Processor

_AVX2 = ("avx", "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw")


class KernelsUnavailableError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    features: tuple[str, ...]
    registers: int  # in vectors of 16 floats

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        features = ",".join(f"+{feature}" for feature in self.features)
        target = binding.Target.from_triple(self.triple)
        # As Numba does: on x86, code that is placed at run time has to use absolute addresses.
        reloc = "static" if target.name.startswith("x86") else "default"
        return target.create_target_machine(features=features, reloc=reloc, codemodel="jitdefault", jit=True)


def host_target() -> Target:
    """It follows PyTorch, so ATEN_CPU_CAPABILITY=avx2 keeps both off AVX-512."""
    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Target("NEON", triple, ("neon",), 8)
    found = binding.get_host_cpu_features()
    if all(map(found.get, _AVX512)) and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return Target("AVX-512", triple, _AVX512, 32)
    if all(map(found.get, _AVX2)) and triple.startswith("x86_64"):
        return Target("AVX2", triple, _AVX2, 8)
    raise KernelsUnavailableError("this processor is neither a 64-bit Arm nor an x86 with AVX2")


def optimized_module(target: Target, checks_bounds: bool) -> Any:
    machine = target.machine()
    module = binding.parse_assembly(emit_module(Processor(target.registers), checks_bounds))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are tiled already. LLVM's usual passes would add little but calls to the C library.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_new_gvn_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


def object_code(target: Target, checks_bounds: bool) -> bytes:
    return target.machine().emit_object(optimized_module(target, checks_bounds))
