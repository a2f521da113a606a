"""`hotloop train` and `hotloop eval`."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from tyro.conf import Positional

from hotloop.contract import Algorithm
from hotloop.errors import EnvError, NonFiniteError
from hotloop.nets.encoders import has_image
from hotloop.runtime.settings import given, require_count
from hotloop.spaces import ImageLayout
from hotloop.training import Policy, Trainer, evaluate, load_policy
from hotloop.training.progress import say

Settings = TypeVar("Settings", bound=Algorithm)


@dataclass(frozen=True)
class Train(Generic[Settings]):
    """Train an agent, save it and evaluate it. Ctrl-C stops early and still saves."""

    env: Positional[str]
    """A Gymnasium id, or a Doom .cfg file."""
    algorithm: Settings
    steps: int = 100_000
    """Environment steps to train for."""
    num_envs: int | None = None
    """Parallel environments. None takes the algorithm's own number."""
    seed: int = 0
    """Seeds the weights, the environments and every draw."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    run_dir: Path | None = None
    """Where metrics.jsonl and the checkpoint go. None makes a new folder under runs/."""
    log_every: int | None = None
    """Steps between rows of the log. None gives about 100 rows."""
    episodes: int = 10
    """Episodes to evaluate at the end."""
    threads: int | None = None
    """Torch's CPU threads. None is one, unless there are images."""
    capture: bool = True
    """Run each step as a CUDA graph."""
    image_layout: ImageLayout = "auto"
    """Where an image's channels are, if its shape does not tell."""

    def run(self) -> int:
        require_count(0, episodes=self.episodes)
        require_count(1, steps=self.steps, **given(threads=self.threads))
        run_dir = self.run_dir or self._new_run_dir()
        names = "num_envs", "seed", "device", "log_every", "capture", "image_layout"
        options = {name: getattr(self, name) for name in names}
        with Trainer(self.env, self.algorithm, total_steps=self.steps, run_dir=run_dir, **options) as trainer:
            _choose_threads(trainer.policy, self.threads)
            _train_and_save(trainer, run_dir / "checkpoint")
        if self.episodes:
            print(trainer.evaluate(self.episodes))
        return 0

    def _new_run_dir(self) -> Path:
        name = re.sub(r"[^\w.-]+", "-", f"{type(self.algorithm).__name__.lower()}-{Path(self.env).name}")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{name}-{n}")).exists())


@dataclass(frozen=True)
class Eval:
    """Play a saved policy, and print its score."""

    path: Positional[Path]
    """A checkpoint, a policy, or the folder of a run."""
    env: str | None = None
    """A Gymnasium id or a Doom .cfg file. None takes the id that it was trained on."""
    episodes: int = 20
    """How many episodes to play."""
    seed: int = 0
    """Episode i is reset with this seed plus i."""
    deterministic: bool = True
    """Take the best action, not a draw."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def run(self) -> int:
        inner = self.path / "checkpoint"
        policy = load_policy(inner if inner.is_dir() else self.path, device=self.device)
        _choose_threads(policy, None)
        policy = policy.with_options(deterministic=self.deterministic, seed=self.seed)
        print(evaluate(policy, self.env or policy.task.saved_env(), self.episodes, seed=self.seed))
        return 0


def _choose_threads(policy: Policy, threads: int | None) -> None:
    # A small network gains nothing from a second thread, and crawls if that thread's core is busy.
    if threads or not has_image(policy.task.spec().observation_space):
        torch.set_num_threads(threads or 1)


def _train_and_save(trainer: Trainer, path: Path) -> None:
    failure = None
    try:
        trainer.train()
    except (KeyboardInterrupt, EnvError, NonFiniteError) as error:  # the run is whole after these
        failure = error
    trainer.save(path)
    say(f"Saved {trainer.steps:,} steps to {path}")
    if failure:
        raise failure
