"""Manifests that were edited, and given the right checksum again."""

import json
import os
import zlib
from pathlib import Path

import pytest

import hotloop as hl
from hotloop.errors import CheckpointError


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("algorithm/settings/hidden", [30_000, 30_000], "network of more than"),
        ("algorithm/settings/frame_stack", 10**9, "spaces declare"),
        ("task/observation_space/shape", [10**8], "spaces declare"),
        ("task/action_space/n", [10**9], "spaces declare"),
        ("task/env_id", ["os:x"], "wrong type"),
        ("trainer/options/num_envs", 10**6, "environments or rows"),
        ("trainer/ranks/0/dataset", [0, 5], "environments or rows"),
        ("trainer/online/asked", 10**18, "run ahead"),
        ("groups/env0/tensors/0/shape", [10**8], "env0 declares"),
        ("trainer/updates", "many", "whole number"),
    ],
)
def test_what_the_files_cannot_hold_is_refused_before_it_is_built(path, value, cause):
    hl.Trainer("CartPole-v1", hl.DQN(capacity=50), progress=False).save("saved")
    manifest = json.loads(Path("saved/hotloop.json").read_text())
    header = {key: manifest.pop(key) for key in ("format", "version", "crc32")}
    *parents, last = path.split("/")
    table = manifest
    for key in parents:
        table = table[int(key) if isinstance(table, list) else key]
    table[last] = value
    header["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    Path("saved/hotloop.json").write_text(json.dumps(header | manifest))
    for load in [hl.Trainer.load] + [hl.load_policy] * (parents[0] != "groups"):
        with pytest.raises(CheckpointError, match=cause):
            load("saved")


def test_a_file_that_would_never_end_is_not_read():
    hl.Trainer("CartPole-v1", hl.DQN(capacity=50), progress=False).policy.save("saved")
    (file,) = Path("saved").glob("policy-*")
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(CheckpointError, match="missing"):
        hl.load_policy("saved")
