"""Draws the manual's pictures into docs/images. Needs the doom and viz extras."""

import argparse
import contextlib
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import torch
from matplotlib import pyplot
from PIL import Image

import hotloop as hl
from hotloop import cli

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"


def curves():
    """Of the runs that docs/benchmarks.md trains into runs/."""
    for name in ("mujoco", "lunar-lander", "minatar"):
        cli.main(["plot", f"runs/{name}", "--smooth", "5", "--out", str(IMAGES / f"{name}.png")])


def film():
    """A few seconds of one of those runs, at the true speed. Without a display, set MUJOCO_GL=osmesa."""
    policy = hl.load_policy("runs/mujoco/Walker2d-v5/seed-0", device="cpu")
    view = {"width": 330, "height": 220, "camera_id": -1, "default_camera_config": {"distance": 2.8, "elevation": -10}}
    with gym.make("Walker2d-v5", render_mode="rgb_array", **view) as env:
        obs, _ = env.reset(seed=0)
        env.render()
        frames, camera = [], env.unwrapped.mujoco_renderer.viewer.cam
        for step in range(450):
            obs, *_ = env.step(policy.act(obs))
            if step >= 200 and step % 5 == 0:
                camera.lookat[:] = env.unwrapped.data.qpos[0], 0, 0.8
                frames.append(Image.fromarray(env.render()))
        milliseconds = 5 * 1000 * env.unwrapped.dt
    palette = frames[0].quantize(64, Image.Quantize.FASTOCTREE)  # one for all frames, which keeps the file small
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(IMAGES / "walker.gif", save_all=True, append_images=rest, duration=milliseconds, loop=0)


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


def tutorials():
    """Runs each in full, and puts its outputs into its page."""
    sys.path.append(str(ROOT / "tests"))
    import manual

    for page in manual.TUTORIALS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            outputs = manual.run_page(page, short=False)
            for picture in Path().glob("*.png"):
                shutil.copy(picture, IMAGES)
        between = re.split(r"(?ms)^```text\n.*?^```$", page.read_text("utf-8"))
        blocks = [f"```text\n{output}```" for output in outputs]
        page.write_text("".join(map("".join, zip(between, [*blocks, ""], strict=True))), "utf-8")


def routes():
    sys.path.append(str(ROOT / "examples"))
    with contextlib.chdir(IMAGES):
        for example in ("two_routes", "steering"):
            runpy.run_module(example, run_name="__main__")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (curves, film, doom, routes, tutorials)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    torch.set_num_threads(1)
    IMAGES.mkdir(exist_ok=True)
    for part in parser.parse_args().parts:
        parts[part]()
