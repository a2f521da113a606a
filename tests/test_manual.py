"""Every code block of the manual runs, and what the manual quotes from the code is there."""

import ast
import re
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from manual import FENCE, PAGES, ROOT, TUTORIALS, blocks_of, run_page, without_figures
from robot_data import write_lerobot
from toys import random_play, small_ppo, trainer

MY_ENVS = """
import gymnasium as gym

def Noisy(env, scale):
    return gym.wrappers.TransformReward(env, lambda reward: reward + scale * env.np_random.normal())

gym.register("Reach-v0", lambda size=1: gym.make("Pendulum-v1", g=size).unwrapped, max_episode_steps=50)
"""


def write_the_readers_files(commands):
    """Those that a page's commands name, and that a reader would have."""
    if "demos.hdf5" in commands:
        write_d4rl("demos.hdf5", random_play(episodes=10))
    if "cartpole.h5" in commands:
        write_d4rl("cartpole.h5", random_play("CartPole-v1"))
    if "examples" in commands:
        shutil.copytree(ROOT / "examples", "examples")
    if "my_envs" in commands:
        Path("my_envs.py").write_text(MY_ENVS)
        shutil.copy(ROOT / "examples/td3.py", "my_agents.py")
    if "export runs/first" in commands:
        with trainer("Pendulum-v1", small_ppo(), run_dir="runs/first", eval_every=64, eval_episodes=1) as run:
            run.train(64)
            run.save("runs/first/checkpoint")
    if "my_robot" in commands:
        write_lerobot(Path("my_robot"), lengths=[4] * 10)
        store = pytest.importorskip("zarr").open_group("pusht_cchi_v7_replay.zarr", mode="w")
        store["data/state"], store["data/action"] = np.random.default_rng(0).normal(size=(2, 20, 2))
        store["meta/episode_ends"] = np.array([10, 20])


def write_d4rl(path, dataset):
    steps = dataset.transitions()
    columns = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    columns |= {"next_observations": steps.next_obs, "terminals": steps.terminated, "timeouts": steps.truncated}
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update({name: column.numpy() for name, column in columns.items()})


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The modules and the environments that a page defines are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    registered = set(gym.registry)
    yield
    for name, module in list(sys.modules.items()):
        if name == "examples" or str(tmp_path) in (vars(module).get("__file__") or ""):
            del sys.modules[name]
    for name in {"Reach-v0", "Ferry-v0", "Arm-v0"} & gym.registry.keys() - registered:
        del gym.registry[name]


@pytest.mark.filterwarnings("ignore:With .* the return fell")  # the tutorial explains it
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_code_runs_and_prints_what_the_page_says(page, empty_folder):
    blocks = blocks_of(page)
    write_the_readers_files("".join(block.code for block in blocks if block.language == "console"))
    printed = run_page(page, short=True)
    expected = [block.code for block in blocks if block.language == "text"]
    assert list(map(without_figures, printed)) == list(map(without_figures, expected))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_escapes_the_tests(page):
    text = page.read_text("utf-8")
    assert "```" not in FENCE.sub("", text)
    # .ci/run runs the commands that install, and test_interruptions.py the SLURM script.
    elsewhere = {"README": {"sh"}, "installing": {"sh"}, "clusters": {"bash"}}.get(page.stem, set())
    assert {block.language for block in blocks_of(page)} <= {"python", "console", "toml", "text", "math", *elsewhere}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text("utf-8")), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text("utf-8"))):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_last_tutorial_builds_the_td3_example():
    (page,) = (page for page in TUTORIALS if "algorithm" in page.stem)
    built = ast.parse("\n".join(block.code for block in blocks_of(page) if block.file))
    _docstring, *example, _script = ast.parse((ROOT / "examples/td3.py").read_text("utf-8")).body
    assert list(map(ast.dump, built.body)) == list(map(ast.dump, example))


def test_troubleshooting_quotes_real_messages():
    sources = (ast.parse(file.read_text("utf-8")) for file in ROOT.glob("src/**/*.py"))
    strings = [str(node.value) for source in sources for node in ast.walk(source) if isinstance(node, ast.Constant)]
    quoted = re.findall(r"^### `(.*)`$", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.M)
    assert quoted and [text for text in quoted if not any(text in string for string in strings)] == []
