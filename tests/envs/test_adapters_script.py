"""The script that checks every adapter must cover them all, and notice a broken one. Also the race's arithmetic."""

import importlib
from pathlib import Path

import pytest

from hotloop.envs import TensorEnv
from hotloop.envs.singles import SingleEnvs


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("adapters")


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_every_adapter_has_a_case(script):
    shipped = {kind.__name__ for kind in subclasses(TensorEnv) if kind.__module__.startswith("hotloop.envs.")}
    tasks = {kind.__name__ for kind in subclasses(importlib.import_module("hotloop.envs").DeviceTask)} | {"DeviceTask"}
    # Two base classes, and mjlab's adapter again.
    assert shipped - tasks - {case.adapter for case in script.CASES.values()} == {
        "HostEnv",
        "ManagerBasedAdapter",
        "MjlabTask",
    }


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (lambda o: o, set()),
        (lambda o: o._replace(next_obs=o.obs), {"contract", "endings"}),
        (lambda o: o._replace(terminated=o.terminated | o.truncated), {"endings"}),
        (lambda o: o._replace(reward=o.reward.double()), {"contract"}),
    ],
    ids=["sound", "no final observation", "a limit as a termination", "float64"],
)
def test_a_broken_step_fails(script, fault, failing, monkeypatch, capsys):
    step = SingleEnvs.step
    monkeypatch.setattr(SingleEnvs, "step", lambda env, action: fault(step(env, action)))
    monkeypatch.setattr(script, "CHECKS", script.CHECKS[:-1])
    assert script.main(["--here", "gymnasium"]) == bool(failing)
    lines = capsys.readouterr().out.splitlines()
    assert {line.split(":")[0].strip() for line in lines if "FAILED" in line} == failing


def test_an_ignored_seed_and_a_run_that_learns_nothing_fail(script, monkeypatch, capsys):
    reset = SingleEnvs.reset
    monkeypatch.setattr(SingleEnvs, "reset", lambda env, seed: reset(env, 0))
    monkeypatch.setattr(script.CASES["gymnasium"], "training_steps", 1100)
    assert script.main(["--here", "gymnasium"]) == 1
    report = capsys.readouterr().out
    assert "another seed gave the same steps" in report and "did not pass 150" in report


def test_an_absent_package_is_no_failure_and_a_crash_is(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(script.CASES["sb3"], "packages", ("no-such-package",))
    assert script.main(["--here", "sb3"]) == script.NOT_INSTALLED

    def python_that(name, does):
        (path := tmp_path / name).write_text(f"#!/bin/sh\n{does}")
        path.chmod(0o755)
        return [name, "--python", f"{name}={path}"]

    fine = [*python_that("ale", "exit 0"), *python_that("sb3", f"exit {script.NOT_INSTALLED}")]
    assert script.main(fine) == 0
    assert script.main([*fine, *python_that("doom", "echo cause >&2; exit 139")]) == 1
    report = capsys.readouterr()
    assert report.out.endswith("ale: passed\nsb3: not installed\ndoom: failed\n") and "cause" in report.err
    assert script.main([*python_that("doom", "exec sleep 60"), "--seconds", "0.1"]) == 1


@pytest.mark.parametrize("arguments", [["gym"], ["--python", "mjlab=no/such/python"], ["--python", "mjlab"]])
def test_bad_arguments_are_refused_before_any_check(script, arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main(arguments)
    assert not capsys.readouterr().out


def test_the_race_times_both_to_rsl_rls_final_return(script):
    def curve(seconds_each, returns):
        return [(seconds_each * (i + 1), 2 * x, 2) for i, x in enumerate(returns)]

    # Of 40 rollouts, a window holds two.
    curves = {"rsl_rl": curve(2, [0] * 29 + [10] * 11), "hotloop": curve(1, range(40)), "idle": curve(1, [9] * 40)}
    compare = importlib.import_module("mjlab_race").compare
    assert list(compare(curves)) == [
        "rsl_rl reaches 10 after 62.0 s, and ends at 10 after 80.0 s",
        "hotloop reaches 10 after 12.0 s, and ends at 38.5 after 40.0 s",
        "idle never reaches 10, and ends at 9 after 40.0 s",
    ]
    assert "no episode has ended" in next(compare({"rsl_rl": [(1.0, 0.0, 0)]}))
