"""`hotloop eval`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from hotloop.cli.options import flag
from hotloop.cli.recipe import choose_threads
from hotloop.cli.resuming import seed_folders
from hotloop.cli.scores import print_scores
from hotloop.errors import SettingError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax
from hotloop.flow.search import Search
from hotloop.policies import Policy, load_policy
from hotloop.policies.evaluation import MAX_EPISODE_STEPS
from hotloop.reports.video import record_video
from hotloop.settings import given, require_count
from hotloop.training.progress import say

_SEARCHES: dict[str, Any] = {"best-of-n": BestOfN, "softmax": Softmax, "beam": BeamSearch, "guided": Guided, "smc": SMC}


@dataclass(frozen=True)
class Searching:
    """For a flow policy. A setting left at None takes the search's own default."""

    search: Literal["one-step", "best-of-n", "softmax", "beam", "guided", "smc"] | None = None
    """How to choose each action. None is best-of-n, as in training."""
    n: int | None = None
    """Candidates, for best-of-n and softmax."""
    temperature: float | None = None
    """In reward units, for softmax, guided and smc."""
    steps: int | None = None
    """Steps from noise to an action, for best-of-n, guided and smc."""
    particles: int | None = None
    """For guided and smc."""
    estimator: Literal["weighted", "glass"] | None = None
    """Of the value's gradient, for guided."""
    beam: int | None = None
    """Actions that beam keeps."""
    branches: int | None = None
    """Children of each of those."""
    rounds: int | None = None
    """Times that beam branches."""

    def build(self) -> Search | None:
        settings = given(**{name: value for name, value in vars(self).items() if name != "search"})
        taken = {name: {field.name for field in fields(kind)} for name, kind in _SEARCHES.items()}
        for name in settings.keys() - taken.get(self.search or "", set()):
            takers = " or ".join(search for search, names in taken.items() if name in names)
            raise SettingError(f"{flag(name)} belongs to --search {takers}. Choose that, or leave it out.")
        if self.search is None:
            return None
        return BestOfN(1) if self.search == "one-step" else _SEARCHES[self.search](**settings)


@dataclass(frozen=True)
class Eval:
    """Play a saved policy, and print its score."""

    path: Positional[Path]
    """A checkpoint, a policy, or the folder of a run or of several seeds."""
    searching: Searching
    env: str | None = None
    """A Gymnasium id or a Doom .cfg file. None takes the id that it was trained on."""
    episodes: int = 20
    """How many episodes to play."""
    seed: int = 0
    """Episode i is reset with this seed plus i."""
    deterministic: bool = True
    """Take the best action, not a draw. Without this flag, a policy acts as it was saved."""
    max_steps: int = MAX_EPISODE_STEPS
    """The step at which an episode that has not ended is cut."""
    execute: int | None = None
    """How many actions of each chunk a flow policy plays. None is all."""
    video: Path | None = None
    """An .mp4 or .gif file to film the first episodes into."""
    video_episodes: int = 1
    """How many episodes to film."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    capture: bool = True
    """On a GPU, act through CUDA graphs, unless the policy was trained without them."""

    def run(self, typed: Collection[str] = ()) -> int:
        require_count(1, episodes=self.episodes, video_episodes=self.video_episodes, max_steps=self.max_steps)
        require_count(0, seed=self.seed)
        search, paths = self.searching.build(), seed_folders(self.path) or {0: self.path}
        options: dict[str, Any] = {"execute": self.execute, "seed": self.seed}
        if "deterministic" in typed:
            options["deterministic"] = self.deterministic
        policies = {seed: self._load(path).with_options(search=search, **options) for seed, path in paths.items()}
        first = next(iter(policies.values()))
        choose_threads(first, None)
        env = self.env or first.task.saved_env()
        if self.video:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a display
            frames = record_video(first, env, self.video, self.video_episodes, self.seed)
            say(f"Wrote {frames:,} frames to {self.video}")
        print_scores(policies, env, self.episodes, self.seed, self.max_steps)
        return 0

    def _load(self, path: Path) -> Policy:
        return load_policy(path, device=self.device, capture=None if self.capture else False)
