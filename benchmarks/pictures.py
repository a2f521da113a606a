"""Draws the manual's pictures into docs/images. Needs the doom and viz extras."""

import argparse
import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from matplotlib import pyplot

import hotloop as hl
from hotloop import cli

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"


def curves():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("dqn", "ppo"):
            cli.main(f"train {name} CartPole-v1 --steps 50000 --seeds 0 1 2 --run-dir {name.upper()}".split())
        cli.main(["plot", "DQN", "PPO", "--out", str(IMAGES / "cartpole.png")])


def doom():
    """What the ConvNet is given, a few idle steps into four scenarios."""
    figure, panels = pyplot.subplots(2, 2, figsize=(5.6, 3.7), layout="constrained")
    scenarios = "Basic", "DefendCenter", "HealthGathering", "DeadlyCorridor"
    for panel, scenario in zip(panels.flat, scenarios, strict=True):
        with contextlib.closing(hl.envs.make_env(f"Vizdoom{scenario}-v1", 1, "cpu")) as env:
            env.reset(0)
            frames = [env.step(torch.zeros(1, dtype=torch.int64)).obs.clone() for _ in range(4)]
        panel.imshow(frames[-1][0].permute(1, 2, 0), interpolation="nearest")
        panel.set_title(f"Vizdoom{scenario}-v1", fontsize=9)
        panel.set_axis_off()
    figure.savefig(IMAGES / "doom.png", dpi=100)


def routes():
    sys.path.append(str(ROOT / "examples"))
    with contextlib.chdir(IMAGES):
        for example in ("two_routes", "steering"):
            runpy.run_module(example, run_name="__main__")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (curves, doom, routes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    torch.set_num_threads(1)
    IMAGES.mkdir(exist_ok=True)
    for part in parser.parse_args().parts:
        parts[part]()
