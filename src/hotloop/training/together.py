"""`hl.train_together`."""

from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection

from hotloop.errors import HotloopError, RankError, SettingError, warn
from hotloop.graphs.shortcuts import takes_shortcuts
from hotloop.settings import given, require_count
from hotloop.system.cores import usable_cores
from hotloop.system.devices import require_float32
from hotloop.training.forking import obstacle_to_forking, training_in_a_process
from hotloop.training.loop import Turns
from hotloop.training.requirements import require_trainable
from hotloop.training.signals import Signals
from hotloop.training.trainer import Trainer
from hotloop.training.turns import Entrant, failure_of, leave, take_turns, training


def train_together(trainers: Iterable[Trainer], steps: int | None = None) -> list[dict[str, float]]:
    """Train several trainers side by side, each with the result that its own `train(steps)` would give.

    On a GPU each has a CUDA stream of its own. On a CPU each has a forked process, if that can be exact, and otherwise
    they take turns. If some fail, the others still finish, and `FailedRunsError` is raised then.

    Args:
        trainers: Trainers that share no environment, folder or weights. Their algorithms, tasks and devices may differ.
        steps: How many more steps each takes. With None, each goes on to its `total_steps`.

    Returns:
        The last row of each one's log, in the order given.
    """
    trainers = _checked(trainers, steps)
    forked, children, unsaved = _to_be_forked(trainers), list[Connection](), list[Trainer]()

    def turns_of(trainer: Trainer) -> Turns[None]:
        yield from training_in_a_process(trainer, steps, children) if trainer in forked else training(trainer, steps)
        unsaved.append(trainer)  # whatever ends a run early has also saved it

    entrants = [Entrant(each, turns_of(each), _length(each, steps)) for each in trainers]
    rows_before, signals = [each._row for each in trainers], Signals()
    with signals.caught(saves=any(each._folder for each in trainers)):
        endings = take_turns(entrants, signals, any(each.progress for each in trainers))
        if endings or signals.received:  # the program may end here, before the caller can save those that finished
            _save(unsaved)
    if failures := leave(signals, endings):
        raise failure_of(failures, [_name(place, each) for place, each in enumerate(trainers)])
    return [x._counters() if x._row == before else x._row for x, before in zip(trainers, rows_before, strict=True)]


def _checked(trainers: Iterable[Trainer], steps: int | None) -> list[Trainer]:
    """All that can be refused is refused before any of them has moved."""
    if isinstance(trainers, str) or not isinstance(trainers, Iterable):
        raise SettingError(f"trainers must be a list, as in hl.train_together([first, second]), not {trainers!r:.80}.")
    if not (trainers := list(trainers)):
        raise SettingError("trainers is empty. Give at least one hl.Trainer.")
    require_count(0, **given(steps=steps))
    require_float32()
    for place, trainer in enumerate(trainers):
        if not isinstance(trainer, Trainer):
            raise SettingError(f"trainers[{place}] must be an hl.Trainer, not {trainer!r:.80}.")
        try:
            _require_ready(trainer, steps)
            _require_apart(trainer, trainers[:place])
        except HotloopError as error:
            raise type(error)(f"{_name(place, trainer)}: {error}") from None
    return trainers


def _require_ready(trainer: Trainer, steps: int | None) -> None:
    require_trainable(trainer.engine, trainer._closed)
    if trainer.ranks.count > 1:
        raise RankError("It has several ranks, and so waits for other processes. Leave torchrun out, or call train().")
    if trainer._loop.is_running:
        raise SettingError("It is training already. Call this after its train() has returned, and not from a hook.")
    if steps is None and trainer.total_steps is None:
        raise SettingError("The run has no length. Give train_together steps, or give the trainer total_steps.")


def _require_apart(trainer: Trainer, earlier: Sequence[Trainer]) -> None:
    for place, other in enumerate(earlier):
        assert trainer.engine.hold is not None and other.engine.hold is not None
        if trainer is other:
            raise SettingError(f"It is the same object as trainers[{place}]. Build one trainer for each run.")
        if not trainer.engine.hold.layers.isdisjoint(other.engine.hold.layers):
            raise SettingError(f"It has the same environment as trainers[{place}]. Give each its own, or an id.")
        if trainer._folder and other._folder and trainer._folder.path == other._folder.path:
            raise SettingError(f"It has the same folder as trainers[{place}]. Give each its own run_dir.")
        if not set(trainer.agent.parameters()).isdisjoint(other.agent.parameters()):
            raise SettingError(f"It shares weights with trainers[{place}]. Have each build its own networks.")


def _to_be_forked(trainers: Sequence[Trainer]) -> list[Trainer]:
    on_a_cpu = {place: each for place, each in enumerate(trainers) if takes_shortcuts(each.device)}
    if len(on_a_cpu) < 2 or usable_cores() < 2:
        return []
    obstacles = {place: found for place, each in on_a_cpu.items() if (found := obstacle_to_forking(each))}
    if obstacles:
        first = min(obstacles)
        warn(
            f"{len(obstacles)} of {len(trainers)} trainers take turns in this process, which gives the same results, "
            f"but no sooner. trainers[{first}] cannot have a process of its own, because {obstacles[first]}"
        )
    return [each for place, each in on_a_cpu.items() if place not in obstacles]


def _length(trainer: Trainer, steps: int | None) -> int:
    return max(0, (trainer.total_steps or 0) - trainer.steps) if steps is None else steps


def _save(trainers: Sequence[Trainer]) -> None:
    for trainer in trainers:
        if trainer._folder:
            try:
                trainer._checkpoint(trainer._folder)
            except Exception as error:  # it must not hide what has ended the call
                warn(f"The finished run in {trainer._folder.path} could not be saved: {error}")


def _name(place: int, trainer: Trainer) -> str:
    return f"trainers[{place}] (seed {trainer.seed})"
