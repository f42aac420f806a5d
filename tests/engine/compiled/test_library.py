"""Building, caching and loading the kernels, and what guards their memory."""

import re
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch

import rayfl
from rayfl.core.notices import announcements_to
from rayfl.engine.compiled.kernels import copies, library, machine_code
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import Buffer, pairs, slot
from rayfl.engine.compiled.scratch import Scratch
from rayfl.engine.compiled.slots import ProgramError
from tests.engine.compiled.support import bench_of, counted_calls
from tests.engine.support import mlp
from tests.support import ENVIRONMENT, MLP, small


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the kernels as a new process would, and gives what it announces. A build is only a copy here."""
    target = machine_code.host_target()
    code = library._cached_code(target, False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "object_code", lambda *_: code)

    def load():
        lines = []
        with announcements_to(lines.append):
            assert library.load_kernels.__wrapped__(target, False)(0, 0, 0, 0) == 0
        return lines

    return load


def test_the_kernels_are_built_once_with_a_line_that_says_so(load, tmp_path):
    [line] = load()
    assert re.fullmatch(
        r"Compiled the kernels for \S+ in [\d.]+ s\. Later runs find them in .*kernels\.", line
    )
    assert load() == []


@pytest.mark.parametrize(
    "damage", [lambda stored: stored[:-9], lambda stored: b"", lambda stored: stored[::-1]]
)
def test_a_damaged_cache_is_built_again(load, tmp_path, damage):
    load()
    [path] = tmp_path.rglob("*.bin")
    path.write_bytes(damage(path.read_bytes()))
    assert (len(load()), len(load())) == (1, 0)


def test_a_cache_that_cannot_be_written_only_costs_time(load, tmp_path):
    (tmp_path / "cache").write_text("a file, since a folder's permissions would not stop root")
    assert "Set XDG_CACHE_HOME" in load()[0]


@pytest.mark.slow
def test_of_several_processes_one_builds(tmp_path):
    script = (
        "from rayfl.core.notices import announcements_to\n"
        "from rayfl.engine.compiled.kernels.library import host_kernels\n"
        "with announcements_to(print): print(host_kernels()(0, 0, 0, 0))"
    )
    options = {
        "env": ENVIRONMENT | {"XDG_CACHE_HOME": str(tmp_path)},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    processes = [subprocess.Popen([sys.executable, "-c", script], **options) for _ in range(3)]
    printed = [process.communicate()[0] for process in processes]
    assert all(text.endswith("0\n") for text in printed)
    assert sum("Compiled" in text for text in printed) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "features", "registers"),
    [
        ("x86_64-pc-windows-msvc-elf", machine_code._AVX2, 8),
        ("x86_64-pc-windows-msvc-elf", machine_code._AVX512, 32),
        ("arm64-apple-darwin", ("neon",), 8),
        ("aarch64-unknown-linux-gnu", ("neon",), 8),
    ],
)
def test_other_systems_get_code_that_calls_no_library(triple, features, registers):
    target = machine_code.Target("other", triple, features, registers)
    try:
        machine = target.machine()
    except RuntimeError:
        pytest.skip("this build of llvmlite cannot generate code for that processor")
    assembly = machine.emit_assembly(machine_code.optimized_module(target, False))
    assert re.search("vfmadd|fmla", assembly)
    assert not re.findall(r"mem(?:set|cpy|move)|chkstk|\b_?(?:fmaf|sqrtf|bzero)\b", assembly)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_avx2_and_avx512_give_one_fingerprint(tmp_path):
    script = """
import sys, rayfl
from rayfl.engine.compiled.kernels.machine_code import host_target
data = {"source": {"name": "synthetic", "samples": 400, "features": [1, 28, 28], "classes": 10}}
data["partition"] = {"name": "dirichlet", "clients": 7}
common = {"data": data, "rounds": 2, "report": False, "runtime": {"backend": "local", "gpus_per_actor": 0}}
print(host_target().name)
for model in ("mlp", "lenet"):
    for algorithm in ("fedavg", "fedprox"):
        experiment = common | {"model": model, "algorithm": algorithm, "train": {"batch_size": 10}}
        result = rayfl.run(experiment, f"{sys.argv[1]}/{model}-{algorithm}", quiet=True)
        print(result.summary["engine"], result.fingerprint)
"""
    (narrow, *first), (wide, *second) = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path / name],
            env=ENVIRONMENT | {"ATEN_CPU_CAPABILITY": name},
            text=True,
        ).splitlines()
        for name in ("avx2", "avx512")
    )
    assert (narrow, wide) == ("AVX2", "AVX-512")
    assert first == second
    assert len(set(first)) == 4
    assert all(line.startswith("compiled ") for line in first)


def without_kernels():
    error = machine_code.KernelsUnavailableError("this processor is too old")
    return patch("rayfl.engine.compiled.kernels.library._host_target", side_effect=error)


def test_without_kernels_auto_falls_back_and_says_why(tmp_path, capsys):
    with without_kernels():
        assert rayfl.run(small(MLP), tmp_path / "auto").summary["engine"] == "cohort"
        with pytest.raises(rayfl.InputError, match="the kernels cannot be built: this processor is too old"):
            rayfl.run(small(MLP, engine="compiled"), tmp_path / "asked")
    assert "cannot be built: this processor is too old" in " ".join(capsys.readouterr().out.split())


def test_without_kernels_a_compiled_folder_opens_and_resumes(tmp_path):
    experiment = small(MLP, engine="auto", personalize={"name": "ft", "epochs": 1})
    begun = rayfl.run(experiment, tmp_path, quiet=True)
    client = begun.clients["client"][0].as_py()
    expected = begun.model(client, "ft").state_dict()
    with without_kernels():
        torch.testing.assert_close(rayfl.load(tmp_path).model(client, "ft").state_dict(), expected)
        resumed = rayfl.run(experiment, tmp_path, overrides={"rounds": 4}, quiet=True)
    assert any("The loop engine stands in" in caution for caution in resumed.summary["cautions"])
    assert resumed.rounds["round"].to_pylist() == [1, 2, 3, 4]


def copying(out, start=0, length=20):
    def emit(passes):
        runs = pairs(np.array([start]), np.array([0]))
        options = {"out_pitch": 0, "pitch": 0, "rows": 1, "runs": runs, "length": length}
        passes.emit(copies.copy_runs, out=out, x=slot("x", 20), **options)

    return Plan({}, emit)


@pytest.mark.parametrize(
    ("plan", "x"),
    [
        (copying(Buffer(Scratch(19))), torch.zeros(20)),
        (copying(Buffer(Scratch(20), 1)), torch.zeros(20)),
        (copying(Buffer(Scratch(20), -1)), torch.zeros(20)),
        (copying(Buffer(Scratch(20)), start=1), torch.zeros(21)),
        (copying(Buffer(Scratch(20)), start=-1), torch.zeros(20)),
        (copying(Buffer(Scratch(20)), length=-1), torch.zeros(20)),
        (copying(Buffer(Scratch(20))), torch.zeros(19)),
        (copying(Buffer(Scratch(20))), torch.zeros(40)[::2]),
        (copying(Buffer(Scratch(20))), torch.zeros(20, dtype=torch.float16)),
        (copying(Buffer(Scratch(20))), np.zeros(19, np.float32)),
    ],
)
def test_no_kernel_sees_an_offset_outside_its_buffer(plan, x):
    plan._slots[0]._run = lambda *_: pytest.fail("a kernel ran")
    with pytest.raises(ProgramError):
        plan.run((1,), {"x": x, "rows": np.zeros(1, np.int64)})


def test_the_bounds_checks_catch_a_kernel_that_reaches_further_than_it_declares(bounds_checks):
    bound = {"x": torch.zeros(20), "rows": np.zeros(1, np.int64)}
    copying(Buffer(Scratch(20))).run((1,), bound)
    with (
        patch.dict(vars(copies.copy_runs), reach=lambda k: {"out": 20, "x": 19}),
        pytest.raises(ProgramError, match="copy_runs reached outside a buffer"),
    ):
        copying(Buffer(Scratch(20))).run((1,), bound)


@pytest.mark.parametrize(("array", "value"), [("y", 3), ("y", -1), ("rows", 10**6), ("rows", -1)])
def test_a_label_or_a_row_out_of_range_never_reaches_a_kernel(array, value):
    bench = bench_of(mlp)
    (bench.federation.y if array == "y" else bench.federation.train.numbers)[0] = value
    with counted_calls() as calls, pytest.raises(ProgramError, match="lies outside"):
        bench.run("compiled")
    assert not calls.called
