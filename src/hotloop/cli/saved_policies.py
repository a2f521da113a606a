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
from hotloop.cli.resuming import seed_folders
from hotloop.cli.trust import Trust, require_trusted
from hotloop.contract import declared
from hotloop.errors import CheckpointError, SettingError
from hotloop.flow import SMC, BeamSearch, BestOfN, Guided, Softmax
from hotloop.flow.search import Search
from hotloop.io.archive import Archive
from hotloop.io.descriptions import recorded_name
from hotloop.policies import Policy, load_policy
from hotloop.settings import given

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
class SavedPolicies:
    path: Positional[Path]
    """A checkpoint, a policy, or the folder of a run or of several seeds."""
    searching: Searching
    algorithm: str | None = None
    """Your own algorithm as module:Class, if it has moved or was run from a script. Its settings stay as saved."""
    trust: Trust = ()

    def archives(self) -> dict[int, Archive]:
        """By their seeds. A lone one has 0."""
        return {seed: Archive(path) for seed, path in (seed_folders(self.path) or {0: self.path}).items()}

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
