"""How a sweep's jobs are run: by real workers, or where no training is needed, by quick scripts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from toys import assert_same
from waiting import is_gone, wait_until

import hotloop as hl
from hotloop.cli import main, processes
from hotloop.cli.processes import run_in_processes, runs_at_once
from hotloop.cli.sweep_plan import Job
from hotloop.system import cgroups

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and process groups")

PPO = "--steps 64 --num-envs 1 --rollout-steps 8 --minibatch-size 8 --epochs 1 --episodes 2 --no-tensorboard"
TASKS = '''
import os, signal, time
from pathlib import Path
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Fragile(CartPoleEnv):
    """At its twentieth step, it does what the file named mishap says."""
    steps = 0
    def step(self, action):
        self.steps += 1
        if self.steps == 20 and Path("mishap").exists():
            mishap = Path("mishap").read_text()
            handler, caught = signal.getsignal(signal.SIGTERM), []
            signal.signal(signal.SIGTERM, lambda *args: (caught.append(1), handler(*args)))
            Path("mishap").unlink()
            if mishap == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if mishap == "sweep stopped":
                os.kill(os.getppid(), signal.SIGTERM)
            while not caught:
                time.sleep(0.01)
        return super().step(action)

if "Fragile-v0" not in gym.registry:
    gym.register("Fragile-v0", Fragile, max_episode_steps=50)
'''


@pytest.fixture
def fragile(monkeypatch, tmp_path):
    Path("fragile_tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)
    return "fragile_tasks:Fragile-v0"


@pytest.fixture
def run_scripts(monkeypatch):
    """Runs a job for each piece of Python, and gives the endings in the jobs' order."""
    script = "import json, os, signal, subprocess, sys, time; os.chdir(sys.argv[1]); exec(open('script').read())"
    monkeypatch.setattr(processes, "WORKER", (sys.executable, "-I", "-S", "-c", script))

    def run(scripts, at_once, **config):
        jobs, endings = [Job(Path(str(number)), {"threads": 1} | config) for number in range(len(scripts))], []
        for job, text in zip(jobs, scripts, strict=True):
            job.folder.mkdir(exist_ok=True)
            (job.folder / "script").write_text(text)
        run_in_processes(jobs, at_once, endings.append)
        return sorted(endings, key=lambda ending: ending.job.folder)

    return run


def outcome(folder):
    log = {name: x for name, x in hl.load_metrics(folder).items() if not name.endswith("per_second")}
    scores = Path(folder, "result.toml").read_text().partition("[scores]")[2]
    assert "final_return" in scores
    return log, hl.load_policy(folder).controller.state_dict(), list(scores.encode())


def test_a_killed_run_stops_no_other_and_each_is_the_same_as_train(cli, capsys, fragile):
    Path("mishap").write_text("killed")
    line = f"sweep ppo {PPO} --vary env {fragile} CartPole-v1 --seed 3 --run-dir s --jobs 1"
    assert main(line.split()) == 1
    printed, (log,) = capsys.readouterr(), Path("s").glob("*Fragile*/seed-3/output.log")
    assert "| 1 failed " in printed.out and "(1 seed)" in printed.out
    assert f"If the memory ran out, lower --jobs. Its output is in {log}" in printed.err
    assert cli(f"{line} --resume").out.count("(1 seed)") == 2
    assert log.read_text().count("PPO on 1 x") == 2 and "Resuming after 14 steps" in log.read_text()
    torch.set_num_threads(2)  # as on a machine with two cores, where the first weights must be the same
    cli(f"train ppo CartPole-v1 {PPO} --seed 3 --run-dir alone")
    assert_same(outcome("alone"), outcome("s/env=CartPole-v1/seed-3"))


def test_a_signal_to_the_sweep_saves_its_runs(cli, capsys, fragile):
    Path("mishap").write_text("sweep stopped")
    before = psutil.Process().children()
    with pytest.raises(SystemExit, match="143"):
        main(f"sweep ppo {fragile} {PPO} --checkpoint-every 0 --seeds 0 1 --jobs 1 --run-dir s".split())
    assert capsys.readouterr().err.endswith(f"To carry on: hotloop sweep --resume --run-dir s --trust {fragile}\n")
    assert "Saved 20 steps" in Path("s/seed-0/output.log").read_text() and not Path("s/seed-1").exists()
    assert "| 2 unfinished" in cli("table s").out and psutil.Process().children() == before


def test_a_run_saves_and_ends_if_its_sweep_is_killed(fragile):
    Path("mishap").write_text("waits")
    config = tomli_w.dumps({"algorithm": "ppo", "env": fragile, "num_envs": 1, "tensorboard": False})
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*processes.WORKER, "run", config], env=variables, **pipes) as worker:
        wait_until(lambda: not Path("mishap").exists() or worker.poll() is not None)
        _, said = worker.communicate()  # which closes the pipe, as the sweep's end does
    assert worker.returncode == 143 and "Saved 20 steps" in said


def test_each_way_of_ending_is_told(run_scripts):
    Path("4/output.log").mkdir(parents=True)
    scripts = [
        "print('warning: odd', flush=True); raise ValueError('bad')",
        "sys.exit('error: No such task.')",
        "os.kill(os.getpid(), signal.SIGTERM)",
        "sys.exit(3)",
        "pass",
    ]
    endings = run_scripts(scripts, 2)
    starts = [
        "ValueError: bad",
        "No such task.",
        "It was ended by signal 15",
        "It exited with status 3",
        "It could not",
    ]
    assert [ending.last_words[: len(start)] for ending, start in zip(endings, starts, strict=True)] == starts
    assert endings[0].warnings == ["odd"] and "Traceback" in Path("0/output.log").read_text()
    assert run_scripts(["pass"], 1)[0].warnings == []  # those of the first try are not told again


def test_what_a_crashed_run_leaves_behind_is_ended(run_scripts):
    run_scripts(["print(subprocess.Popen(['sleep', '600']).pid, flush=True); os._exit(1)"], 1)
    wait_until(lambda: is_gone(int(Path("0/output.log").read_text())))


def test_ctrl_c_asks_every_run_to_stop_and_kills_one_that_will_not(run_scripts, monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_TO_SAVE", 3)
    deaf = "signal.signal(15, signal.SIG_IGN); print(os.getpid(), flush=True); time.sleep(600)"
    willing = """
signal.signal(15, lambda *_: sys.exit('saved'))
while not os.path.getsize('../0/output.log'): time.sleep(0.01)
os.kill(os.getppid(), signal.SIGINT)
time.sleep(600)"""
    with pytest.raises(KeyboardInterrupt):
        run_scripts([deaf, willing, "pass"], 2)
    assert is_gone(int(Path("0/output.log").read_text())) and Path("1/output.log").read_text() == "saved\n"
    assert not Path("2/output.log").exists()


@pytest.mark.parametrize(
    ("visible", "device", "expected"),
    [("", "auto", ["0", "1", "0"]), ("GPU-a, 7", "cuda", ["GPU-a", "7", "GPU-a"]), ("5,6", "cuda:1", ["5,6"] * 3)],
)
def test_runs_go_side_by_side_with_one_thread_and_one_card_each(run_scripts, monkeypatch, visible, device, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    script = """
print(json.dumps([os.environ['CUDA_VISIBLE_DEVICES'], os.environ['OMP_NUM_THREADS']]))
for _ in range(6000):
    if os.path.exists('../2/output.log'): break
    time.sleep(0.01)
else: print('The last job never began.')"""
    run_scripts([script] * 3, 3, device=device)
    assert [json.loads(Path(f"{n}/output.log").read_text()) for n in range(3)] == [[card, "1"] for card in expected]


@pytest.mark.parametrize(
    ("membership", "files", "threads", "expected"),
    [
        ("", {}, 1, 16),
        ("0::/job", {"job/cpu.max": "max 100000"}, 4, 4),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "800000 100000"}, 1, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 2, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": 6000, "cpu/job/cpu.cfs_period_us": 1000}, 1, 6),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 1, 16),
    ],
)
def test_as_many_runs_go_at_once_as_the_job_has_cores(monkeypatch, tmp_path, membership, files, threads, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert runs_at_once([Job(Path(), {"threads": threads})]) == expected
