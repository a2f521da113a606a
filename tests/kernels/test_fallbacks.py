"""Whatever is wrong with the compiler, the processor or the cache, a run gives one message and the right result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hotloop.errors import CompileError, HotloopWarning, SettingError, Warnings
from hotloop.graphs import compiled
from hotloop.graphs.native import cache, compiler
from hotloop.kernels import fused, fused_cpu

CPU = torch.device("cpu")
SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
TRAIN = """
import warnings, hotloop as hl
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    trainer = hl.Trainer("hotloop/CartPole-v1", hl.PPO(rollout_steps=16, hidden=(8,)), device="cpu", progress=False)
    print(trainer.train(256)["value_loss"], *(each.message for each in caught), sep="\\n")
"""


def run_python(code, **variables):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_warned", Warnings())
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """`answer` then loads as a new process would, and this list grows whenever the compiler runs."""
    calls, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *args: (calls.append(args), build(*args))[1])
    monkeypatch.setattr(compiler, "_load", compiler._load.__wrapped__)
    return calls


def answer():
    return compiler.load(SOURCE).answer()


def test_code_is_built_once_and_kept_where_only_its_user_can_write(folder, builds):
    assert (answer(), answer(), len(builds)) == (42, 42, 1)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\x7fELF"), lambda path: path.chmod(0o777)])
def test_a_library_that_is_damaged_or_open_to_others_is_built_again(folder, builds, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "first"))
    answer()
    folder.mkdir(0o700)
    for path in (tmp_path / "first").iterdir():  # a copy, since this process has the original mapped
        (folder / path.name).write_bytes(path.read_bytes())
        damage(folder / path.name)
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(folder))
    with pytest.warns(HotloopWarning, match="was damaged, or open to other users") as caught:
        assert (answer(), answer()) == (42, 42)
    assert (len(builds), len(caught)) == (2, 1)


def make_shared(folder, monkeypatch):
    folder.mkdir()
    folder.chmod(0o777)


def make_read_only(folder, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)  # the permissions would not stop root


@pytest.mark.parametrize("spoil", [make_shared, make_read_only, lambda folder, _: folder.touch()])
def test_a_folder_that_cannot_be_used_is_reported_once(folder, builds, spoil, monkeypatch):
    spoil(folder, monkeypatch)
    with pytest.warns(HotloopWarning, match="cannot be kept in.*HOTLOOP_CACHE_DIR") as caught:
        assert (answer(), answer()) == (42, 42)
    assert (len(builds), len(caught)) == (2, 1)


def test_a_full_cache_drops_its_oldest_libraries_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_LIBRARIES", 3)
    keys = [cache.checksum(bytes([number])) for number in range(4)]
    for age, key in enumerate(keys):
        os.utime(cache.keep(key, b"code"), (age, age))
        (folder / "mine.so").touch()
    assert [cache.find(key) is not None for key in keys] == [False, False, True, True]
    assert (folder / "mine.so").exists()


def test_inductor_uses_the_cache_unless_the_user_has_chosen_a_folder(folder, monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    for before, after in (default_cache_dir(), folder / "inductor"), (tmp_path, tmp_path):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))  # torch sets the first by itself
        compiled._inductor()
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(after)


@pytest.mark.parametrize("named", ["/nonexistent", '"g++'])
def test_a_compiler_that_cannot_be_run_is_named(named, monkeypatch):
    monkeypatch.setenv("CXX", named)
    for need in answer, lambda: compiled.require_compiler(CPU):
        with pytest.raises(CompileError) as caught:
            need()
        assert f"CXX is {named!r}" in str(caught.value)


def test_a_blank_name_is_no_name(monkeypatch):
    monkeypatch.setenv("CXX", " ")
    assert compiler.find_compiler() is not None


def test_a_build_that_fails_names_the_way_out(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(CompileError, match=r"Use compile=False.*must know C\+\+17"):
        compiled.Compiled(torch.neg)(torch.ones(3))


def test_a_kernel_that_fails_its_self_check_is_not_used(monkeypatch):
    right = fused_cpu.mlp_backward
    monkeypatch.setattr(fused_cpu, "mlp_backward", lambda *args: right(*args[:3], 1.01 * args[3], *args[4:]))
    with pytest.warns(HotloopWarning, match="outputs or gradients differ from torch's"):
        assert fused._checked.__wrapped__(CPU) is None


def test_the_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv(fused.SWITCH, "off")
    with pytest.raises(SettingError, match="HOTLOOP_FUSED is 'off'"):
        fused._checked.__wrapped__(CPU)


@pytest.mark.slow
def test_training_without_a_compiler_or_vector_instructions_gives_the_same_result():
    (expected,) = run_python(TRAIN)
    for variables, causes in [
        ({"CXX": "no-such-compiler"}, ["No C++ compiler was found"]),
        ({"CXX": "false"}, ["it must know C++17"]),
        ({"ATEN_CPU_CAPABILITY": "default"}, ["neither AVX2 nor NEON"] * (compiler.vector_instructions() != "NEON")),
        ({fused.SWITCH: "0"}, []),
    ]:
        loss, *messages = run_python(TRAIN, **variables)
        assert float(loss) == pytest.approx(float(expected), rel=1e-3)
        assert all(cause in message for cause, message in zip(causes, messages, strict=True))


@pytest.mark.slow
@pytest.mark.skipif(compiler.vector_instructions() != "AVX512", reason="the other tests use the narrower vectors")
def test_the_kernels_for_avx2_agree_too():
    code = f"""if True:
        import sys; sys.path.append({str(Path(__file__).parents[1])!r})
        from fused_cases import *
        from hotloop.kernels import fused_cpu
        for case in networks():
            check_mlp(fused_cpu, *case)
        check_adam(fused_cpu.adam_step, (2500, 7, 3), True)
        print(fused_cpu.compiler.vector_instructions())
    """
    assert run_python(code, ATEN_CPU_CAPABILITY="avx2") == ["AVX2"]
