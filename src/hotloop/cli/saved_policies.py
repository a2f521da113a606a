"""The policies that `eval` and `export` are given, with the user's own algorithm if they have one."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from hotloop.agents import BUILT_IN
from hotloop.cli.algorithms import algorithm_class, built, is_own
from hotloop.cli.config import saved_settings
from hotloop.cli.flags import words_of
from hotloop.cli.options import flag
from hotloop.cli.resuming import holds_sweep, seed_folders
from hotloop.cli.trust import Trust, require_trusted
from hotloop.contract import declared
from hotloop.errors import CheckpointError, SettingError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax
from hotloop.flow.search import Search
from hotloop.io.archive import Archive
from hotloop.io.descriptions import recorded_name
from hotloop.policies import Policy, load_policy
from hotloop.reports.grid import Grid, combination_folder
from hotloop.settings import given

_SEARCHES: dict[str, Any] = {"best-of-n": BestOfN, "softmax": Softmax, "beam": BeamSearch, "guided": Guided, "smc": SMC}


@dataclass(frozen=True)
class Searching:
    """For a flow policy. A setting left at None takes the search's own default."""

    search: Literal["one-step", "best-of-n", "softmax", "beam", "guided", "smc"] | None = None
    """How to choose each action. None is best-of-n, as in training."""
    n: int | None = None
    """How many candidate actions best-of-n and softmax draw."""
    temperature: float | None = None
    """The temperature of softmax, guided and smc, in the units of the reward."""
    steps: int | None = None
    """Steps from noise to an action, for best-of-n, guided and smc."""
    particles: int | None = None
    """How many particles guided and smc use."""
    estimator: Literal["weighted", "glass"] | None = None
    """How guided estimates the gradient of the value."""
    beam: int | None = None
    """How many actions the beam search keeps."""
    branches: int | None = None
    """How many new candidates the beam search makes from each action that it keeps."""
    rounds: int | None = None
    """How many times the beam search branches."""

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
class SavedPolicies:
    path: Positional[Path]
    """A checkpoint, a policy, or the folder of a run or of several seeds."""
    searching: Searching
    algorithm: str | None = None
    """Your own algorithm as module:Class, if it has moved or was run from a script. Its settings stay as saved."""
    trust: Trust = ()

    def archives(self) -> dict[int, Archive]:
        """The saved policy of each seed. A single policy counts as seed 0."""
        folders = seed_folders(self.path)
        if not folders and holds_sweep(self.path):
            example = self.path / combination_folder(Grid.read(self.path).combinations()[0])
            if example == self.path:  # nothing varies, so its seeds would lie right here
                raise CheckpointError(f"No run of the sweep in {self.path} has begun. Use hotloop sweep --resume.")
            raise CheckpointError(
                f"{self.path} holds a whole sweep, with a folder for each combination of settings. Give one of those, "
                f"such as {example}, or compare them all with hotloop table."
            )
        return {seed: Archive(path) for seed, path in (folders or {0: self.path}).items()}

    def load(self, archives: dict[int, Archive], other_code: Iterable[str] = (), **options: Any) -> dict[int, Policy]:
        """`other_code` is what else the files name and the command will run. `options` are for `load_policy`."""
        sources = {seed: self._source(archive) for seed, archive in archives.items()}
        found = [*filter(None, sources.values()), *other_code]
        require_trusted(self.path, found, [*words_of(self.trust), *filter(None, [self.algorithm])])
        return {seed: _policy(archive, sources[seed], options) for seed, archive in archives.items()}

    def _source(self, archive: Archive) -> str | None:
        """The `module:Class` of its algorithm, unless that is built in."""
        with archive.interpreting():
            saved = archive.manifest["algorithm"]
            if saved["built_in"] and self.algorithm:
                raise SettingError(f"{archive.folder} is of the built-in {saved['name']}. Leave --algorithm out.")
            if saved["built_in"]:
                return None
            if not is_own(source := self.algorithm or recorded_name(saved)):
                raise CheckpointError(
                    f"{archive.folder} is of your own {saved['name']}, and does not say where that is. Give its "
                    f"class, as in --algorithm my_agents:{saved['name']}."
                )
            return source


def _policy(archive: Archive, source: str | None, options: dict[str, Any]) -> Policy:
    kind = None if source is None else algorithm_class(source)
    with archive.interpreting():
        saved = archive.manifest["algorithm"]
        unneeded = declared(kind or BUILT_IN.get(saved["name"]), "learning_only")
        if needed := [name for name in saved["objects"] if name not in unneeded]:
            raise CheckpointError(
                f"{archive.folder} was trained from Python with your own {', '.join(needed)}, which no flag can give. "
                "Open it there, with hl.load_policy(path, algorithm=...)."
            )
        settings = {} if kind is None else saved_settings(saved, kind)
    policy = load_policy(archive.folder, algorithm=None if kind is None else built(kind, settings), **options)
    policy.algorithm_source = source
    return policy
