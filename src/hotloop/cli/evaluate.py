"""`hotloop eval`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotloop.cli.flags import TypedArguments, TypedWrappers, option_of
from hotloop.cli.options import setup_of
from hotloop.cli.recipe import choose_threads
from hotloop.cli.saved_policies import SavedPolicies
from hotloop.cli.scores import print_scores
from hotloop.cli.trust import code_named_in
from hotloop.envs.setups import are_alike
from hotloop.envs.variants import Variant
from hotloop.errors import SettingError
from hotloop.io.archive import Archive
from hotloop.io.descriptions import Task
from hotloop.policies.evaluation import MAX_EPISODE_STEPS
from hotloop.reports.text import printable
from hotloop.reports.video import record_video
from hotloop.settings import given, require_count
from hotloop.training.progress import say


@dataclass(frozen=True)
class Eval(SavedPolicies):
    """Play a saved policy, and print its score."""

    env: str | None = None
    """An environment, as for train. None is the one that it trained in. It gets the run's arguments and wrappers."""
    env_kwargs: TypedArguments = ()
    """Arguments that differ from the run's, or all those of another --env. With none listed, it gets none."""
    wrappers: TypedWrappers = ()
    """Wrappers in the place of the run's. With none listed, it gets none."""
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
        search, archives = self.searching.build(), self.archives()
        wanted = {name: option_of(name, getattr(self, name)) for name in ("env_kwargs", "wrappers") if name in typed}
        record, *others = (self._env_record(archive, wanted) for archive in archives.values())
        if not all(are_alike(record, other) for other in others):
            raise SettingError(f"The seeds in {self.path} differ in their environments. Evaluate each by itself.")
        named = code_named_in(wanted | given(env=self.env))
        found = [name for name in code_named_in(record) if name not in named]
        policies = self.load(archives, found, device=self.device, capture=None if self.capture else False)
        options: dict[str, Any] = {"search": search, "execute": self.execute, "seed": self.seed}
        if "deterministic" in typed:
            options["deterministic"] = self.deterministic
        policies = {seed: policy.with_options(**options) for seed, policy in policies.items()}
        first = next(iter(policies.values()))
        choose_threads(first, None)
        setup = replace(setup_of(record["env_kwargs"], record["wrappers"]), is_inherited=bool(first.task.setup))
        env = Variant(first.task.meaning_of(record["env"]), setup)
        if env.setup or first.task.setup:
            say(printable(f"Playing {env}"))
        if self.video:
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a display
            frames = record_video(first, env, self.video, self.video_episodes, self.seed)
            say(f"Wrote {frames:,} frames to {self.video}")
        print_scores(policies, env, self.episodes, self.seed, self.max_steps)
        return 0

    def _env_record(self, archive: Archive, wanted: dict[str, Any]) -> dict[str, Any]:
        """The environment to play, as a config file would have it. Nothing is imported yet."""
        with archive.interpreting():
            task = Task.from_json(archive.manifest["task"])
        env = self.env or task.env_id or task.saved_env()  # which says why there is none
        kwargs = setup_of(wanted["env_kwargs"], ()).kwargs if "env_kwargs" in wanted else None
        is_same_env = task.env_id in (None, env)
        setup = task.setup if is_same_env else task.setup.for_another(env)
        setup = setup.changed(kwargs, wanted.get("wrappers"), is_same_env)
        return {"env": env, "env_kwargs": setup.recorded_kwargs(), "wrappers": setup.recorded_wrappers()}
