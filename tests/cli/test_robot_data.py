"""The command line on LeRobot datasets."""

import re
from pathlib import Path

from robot_data import CAMERA, SIDE, STATE, write_lerobot

import hotloop as hl

MEMORY = 128 * SIDE * SIDE * 3


def test_inspect(cli):
    write_lerobot(Path("set"), (30, 20), "v3.0")
    printed = re.sub(" +", " ", cli("inspect set --memory 1000").out)
    assert "format LeRobot v3.0\n" in printed and "transitions 48 in" in printed
    assert f"{CAMERA} uint8 (36, 36, 3), from 0 to 200 in 32 of its frames" in printed
    assert "bounds inferred from the actions" in printed and "0.2 MB when decoded; a run streams them" in printed


def test_a_streamed_run_with_renamed_keys_resumes_after_its_dataset_has_moved(cli, refusal):
    write_lerobot(Path("set"), [10] * 16, "v3.0")
    keys = f"--obs-keys pixels={CAMERA} pos={STATE}[:1] pos=task_index"
    printed = cli(f"train bc --dataset set {keys} --memory {MEMORY} --refresh 20 --pretrain-updates 3 --run-dir run")
    assert "action bounds were inferred" in printed.err and "69% of them are at hand" in printed.err
    space = hl.load_policy("run").task.observation_space
    assert (space["pixels"].shape, space["pos"].shape) == ((36, 36, 3), (2,))
    Path("set").rename("moved")
    assert "If it has moved" in refusal("train --resume --run-dir run --pretrain-updates 4")
    write_lerobot(Path("other"), [10] * 16, "v3.0", first_row=1)
    assert "other has changed" in refusal("train --resume --run-dir run --pretrain-updates 4 --dataset other")
    assert "Saved 4 updates" in cli("train --resume --run-dir run --pretrain-updates 4 --dataset moved").err
    assert "Saved 5 updates" in cli("train --resume --run-dir run --pretrain-updates 5").err
