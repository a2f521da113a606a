import sys
from pathlib import Path

import numpy as np
import pytest
from toys import assert_same

import hotloop as hl
from hotloop.io.archive import Archive

SHORT = "--steps 8 --episodes 1 --checkpoint-every 0 --no-tensorboard --no-capture"
OWN = f"my_agents:TD3 my_envs:Reach-v0 {SHORT} --env-kwargs pay=2 --wrappers my_envs:Bonus"


def test_each_seed_of_an_own_algorithm_becomes_an_onnx_file_that_acts_as_it_does(cli, refusal, forget):
    runtime = pytest.importorskip("onnxruntime")
    cli(f"train {OWN} --seeds 3 4 --run-dir run")
    forget()
    assert refusal("export run").endswith(": hotloop export run --trust my_agents:TD3")
    cli("export run --trust my_agents:TD3")
    actions = []
    for seed in (3, 4):
        policy = hl.load_policy(f"run/seed-{seed}", algorithm=sys.modules["my_agents"].TD3())
        (action,) = runtime.InferenceSession(f"policy-seed-{seed}.onnx").run(["action"], {"obs": np.float32([[0.5]])})
        assert action[0] == pytest.approx(policy.act([0.5]), abs=1e-6)
        actions.append(action.item())
    assert actions[0] != actions[1]


def test_a_folder_of_policies_plays_as_the_runs_do_and_keeps_their_environment(cli, forget):
    trained = cli(f"train {OWN} --seeds 3 4 --run-dir run").out
    cli("export run --out small --trust my_agents:TD3")
    assert_same(*(Archive(f"{folder}/seed-4").read("policy") for folder in ("run", "small")))
    assert set(Archive("small/seed-4").manifest["groups"]) == {"policy"}
    forget()
    assert cli("eval small --episodes 1 --trust my_agents:TD3 my_envs:Reach-v0 my_envs:Bonus").out == trained


def test_a_search_is_saved_with_the_policy(cli, fmq):
    cli(f"train {fmq} --steps 0 --pretrain-updates 1 --run-dir run")
    cli("export run --out fast.v2 --format policy --search one-step")
    assert hl.load_policy("fast.v2").controller.search == hl.flow.BestOfN(1)


def test_nothing_of_a_run_is_written_over(cli, refusal, dqn):
    cli(f"train {dqn} --steps 2 --eval-every 2 --eval-episodes 1 --run-dir run")
    files = {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    for words, cause in {
        "run --out run": "belongs to a run",
        "run --out run/best": "belongs to a run",
        "run/best --out run/checkpoint": "belongs to a run",
        "run --out policy.pt": "tells no format",
        "run --out . --format onnx": "is a folder",
        "run --format policy": "writes a folder",
        "run --algorithm my_agents:TD3": "built-in DQN",
        "run --search beam": "only to a flow policy",
        "nowhere": "does not exist",
    }.items():
        assert cause in refusal(f"export {words}")
    assert files == {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
