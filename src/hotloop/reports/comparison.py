"""Sorting runs into methods and environments, and naming each by what sets it apart.

A method is an algorithm with certain settings. Defaults follow the environment, so a setting tells methods apart only
if two runs of one algorithm differ in it on the same environment.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from hotloop.io.run_folder import OWN_CODE
from hotloop.reports.runs import Run
from hotloop.reports.text import printable

Key = TypeVar("Key", bound=Hashable)

UNKNOWN_ENVIRONMENT = "unknown environment"
_FOLDERS_NAMED = 3  # in one label
_SETTINGS_NAMED = 3  # if more than this differ, as with a preset, a label names only those that it needs


class Method(NamedTuple):
    label: str
    runs: dict[str, list[Run]]  # on each environment that it has, where they differ only in their seed


class Comparison(NamedTuple):
    environments: list[str]
    methods: list[Method]
    caveats: list[str]  # differences that the labels do not show


def compare(runs: Sequence[Run]) -> Comparison:
    environment_of = _environments(runs)
    methods: list[Method] = []
    labelled: set[str] = set()
    notes: list[str] = []
    for algorithm, own in _grouped(runs, lambda run: run.facts.get("algorithm", "")).items():
        by_environment = list(_grouped(own, environment_of.__getitem__).values())
        differing = _distinguishing_keys(by_environment)
        keys = _needed_keys(differing, by_environment) if len(differing) > _SETTINGS_NAMED else differing
        labelled.update(differing)
        if unnamed := [key for key in differing if key not in keys]:
            notes.append(f"The {algorithm} methods also differ in: {', '.join(unnamed)}.")
        for label, alike in _labelled(algorithm, own, keys):
            label += f" and {len(unnamed):,} more" * bool(unnamed)
            rows = _without_repeats(alike, environment_of)
            for row in rows:
                # Only its folder sets a repeat apart, or a run of which too little is known.
                where = row.folders() if len(rows) > 1 or not row.is_known else ""
                name = f"{label} in {where}" if label and where else label or where
                methods.append(Method(printable(name), _grouped(row.runs, environment_of.__getitem__)))
    environments = list(dict.fromkeys(environment_of[run] for run in runs))
    notes += _caveats(methods, environments, labelled)
    return Comparison(environments, methods, list(map(printable, notes)))


def _environments(runs: Sequence[Run]) -> dict[Run, str]:
    """Datasets count as part of the environment if every run there has one, as in tables of offline learning."""
    names: dict[Run, str] = {}
    for env, own in _grouped(runs, _env).items():
        all_have_data = all("dataset" in run.facts for run in own)
        keys = [key for key in _differing(own) if _is_of_env(key) or (all_have_data and _is_of_dataset(key))]
        # Even if all the runs share them, these make it another task than the id says.
        keys = list(dict.fromkeys([*keys, *(key for run in own for key in run.facts if _changes_the_task(key))]))
        if not env:
            keys = list(dict.fromkeys(["dataset", *keys]))
        for label, alike in _labelled(env, own, _without_redundant_origins(keys, own)):
            names |= dict.fromkeys(alike, printable(label) or UNKNOWN_ENVIRONMENT)
    return names


def _env(run: Run) -> str:
    """Its id, or the description of a Python object."""
    return run.facts.get("env") or run.facts.get("origin.env", "")


def _is_of_env(key: str) -> bool:
    return _changes_the_task(key) or key in ("env", "origin.env", "origin.env_kwargs")


def _changes_the_task(key: str) -> bool:
    return key.partition(".")[0] in ("env_kwargs", "eval_env", "eval_env_kwargs")


def _is_of_dataset(key: str) -> bool:
    return key in ("dataset", "origin.dataset")


def _distinguishing_keys(environments: Iterable[list[Run]]) -> list[str]:
    """The keys in which one algorithm's runs differ on any one environment.

    Within a single sweep, a key that merely follows from what the sweep varies is left out.
    """
    keys = []
    for runs in environments:
        varied = [key for run in runs for key in run.varied]
        varied = [key for key in dict.fromkeys(varied) if len(_values(runs, key)) > 1]
        is_one_sweep = len({run.source for run in runs}) == 1
        groups = _by_values(runs, varied) if is_one_sweep else [runs]
        keys += _without_redundant_origins([*varied, *(key for group in groups for key in _differing(group))], runs)
    return list(dict.fromkeys(keys))


def _needed_keys(keys: list[str], environments: list[list[Run]]) -> list[str]:
    """A few of `keys` that still tell the same runs apart on each environment.

    What a sweep varies is preferred, and then a setting that holds a word, which says more than a number does.
    """
    runs = [run for own in environments for run in own]
    varied = {key for run in runs for key in run.varied}

    def holds_words(key: str) -> bool:
        return any(value.isidentifier() for value in _values(runs, key) - {"None", "true", "false"})

    def count_groups(keys: list[str]) -> int:
        return sum(len(_by_values(own, keys)) for own in environments)

    needed: list[str] = []
    for key in sorted(keys, key=lambda key: (key not in varied, not holds_words(key))):
        if key in varied or count_groups([*needed, key]) > count_groups(needed):
            needed.append(key)
    return [key for key in keys if key in needed]


def _differing(runs: Sequence[Run]) -> list[str]:
    """A run that has not begun has no defaults yet, so only what its sweep varies can be compared."""
    recorded = [run for run in runs if run.has_record]
    keys = dict.fromkeys(key for run in runs for key in (run.facts if run.has_record else run.varied))
    varied = {key for run in runs for key in run.varied}
    return [key for key in keys if len(_values(runs if key in varied else recorded, key)) > 1]


def _without_redundant_origins(keys: list[str], runs: Sequence[Run]) -> list[str]:
    """Drop each key of run.toml's [origin] table that tells no more runs apart than the option of that name does."""

    def is_redundant(key: str) -> bool:
        option = key.removeprefix("origin.")
        if option == key or option not in keys:
            return False
        return len(_by_values(recorded, [option, key])) == len(_by_values(recorded, [option]))

    recorded = [run for run in runs if run.has_record]
    return [key for key in keys if not is_redundant(key)]


def _labelled(name: str, runs: Sequence[Run], keys: list[str]) -> Iterable[tuple[str, list[Run]]]:
    """The runs that agree on the `keys`, under `name` and their values."""
    shown = {key: _shortened(_values(runs, key)) for key in keys}
    for alike in _by_values(runs, keys):
        facts = alike[0].facts
        pairs = [f"{key}={shown[key][facts[key]]}" for key in keys if key in facts]
        yield " ".join(filter(None, [name, *pairs])), alike


def _shortened(values: set[str]) -> dict[str, str]:
    """Paths without the folders that they all share."""
    paths = [value for value in values if Path(value).is_absolute()]
    shared = _shared_depth([Path(path).parent for path in paths])
    return {value: value for value in values} | {path: str(Path(*Path(path).parts[shared:])) for path in paths}


def _shared_depth(paths: Sequence[Path]) -> int:
    levels = zip(*(path.parts for path in paths), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))


@dataclass
class _Row:
    """Runs of one method, among which no seed comes twice on any environment."""

    sources: list[Path]
    is_known: bool  # otherwise nothing shows that a run from another folder is like them
    runs: list[Run] = field(default_factory=list)
    taken: set[tuple[str, str]] = field(default_factory=set)  # environments and seeds

    def can_take(self, other: "_Row") -> bool:
        return self.is_known and other.is_known and self.taken.isdisjoint(other.taken)

    def nearness_to(self, other: "_Row") -> int:
        """How many parent folders the two have in common."""
        return _shared_depth([self.sources[-1], other.sources[-1]])

    def folders(self) -> str:
        more = len(self.sources) - _FOLDERS_NAMED
        return ", ".join(map(str, self.sources[:_FOLDERS_NAMED])) + f" and {more:,} more" * (more > 0)


def _without_repeats(runs: Sequence[Run], environment_of: dict[Run, str]) -> list[_Row]:
    """A seed that was run twice is no second sample. It may be of a change to the code, which no record shows."""
    folders: dict[Path, _Row] = {}
    for run in runs:
        place = environment_of[run], run.seed
        source = run.path if run.source in folders and place in folders[run.source].taken else run.source
        is_known = "algorithm" in run.facts and environment_of[run] != UNKNOWN_ENVIRONMENT
        folder = folders.setdefault(source, _Row([source], is_known))
        folder.runs.append(run)
        folder.taken.add(place)
    rows: list[_Row] = []
    for folder in folders.values():
        if open_rows := [row for row in rows if row.can_take(folder)]:
            row = max(open_rows, key=folder.nearness_to)
            row.sources += folder.sources
            row.runs += folder.runs
            row.taken |= folder.taken
        else:
            rows.append(folder)
    return rows


def _caveats(methods: list[Method], environments: list[str], labelled: set[str]) -> Iterable[str]:
    def listed(keys: Iterable[str]) -> str:
        return ", ".join(sorted({key for key in keys if not (_is_of_env(key) or _is_of_dataset(key))}))

    rows = [[run for runs in method.runs.values() for run in runs] for method in methods]
    columns = [[run for method in methods for run in method.runs.get(name, [])] for name in environments]
    if keys := listed(key for runs in rows for key in _differing(runs)):
        yield f"Within a method, these differ between environments: {keys}."
    # Each algorithm has its own settings and its own number of environments.
    expected = {"algorithm", "num_envs", *labelled, *(key for runs in rows for run in runs for key in run.settings)}
    options = {key for runs in columns for key in _differing(runs) if not key.startswith("origin.")} - expected
    if options:
        yield f"Between methods, these differ too: {', '.join(sorted(options))}."
    for key in ("wrappers", "eval_wrappers"):
        if len(shared := _values((run for runs in rows for run in runs), key)) == 1 and shared != {"None"}:
            yield f"Every run has {key}={shared.pop()}."
    if keys := listed(key for runs in rows for run in runs for key, value in run.facts.items() if value == OWN_CODE):
        yield f"These are code of your own, which is not recorded, so it is taken to be the same in each run: {keys}."


def _values(runs: Iterable[Run], key: str) -> set[str]:
    return {run.facts.get(key, "None") for run in runs}


def _by_values(runs: Iterable[Run], keys: Sequence[str]) -> list[list[Run]]:
    return list(_grouped(runs, lambda run: tuple(run.facts.get(key, "None") for key in keys)).values())


def _grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups: dict[Key, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups
