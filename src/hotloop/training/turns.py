"""Several trainers in one thread, which gives a turn to whichever can use one."""

import signal
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import torch

from hotloop.envs.host import HostEnv
from hotloop.errors import FailedRunsError
from hotloop.graphs.cuda import Lane
from hotloop.training.loop import Turns
from hotloop.training.phase import Phase
from hotloop.training.progress import ProgressBar
from hotloop.training.requirements import require_pretrainable, require_trainable
from hotloop.training.signals import GivenUp, Signals
from hotloop.training.trainer import Trainer

_MOST_NAMED = 5  # failures whose cause is spelled out in one message


class Entrant(NamedTuple):
    trainer: Trainer
    turns: Turns[None]  # all that it is to do
    length: int  # in steps and updates, for the progress bar


def pretraining(trainer: Trainer) -> Turns[None]:
    """`trainer.pretrain()`, in turns."""
    require_pretrainable(trainer.engine, trainer._offline, trainer._online, None)
    trainer._loop.leave((yield from trainer._turns(trainer._offline, None)))


def training(trainer: Trainer, steps: int | None = None) -> Turns[None]:
    """`trainer.train(steps)`, in turns."""
    require_trainable(trainer.engine, trainer._closed)
    trainer._loop.leave((yield from trainer._turns(trainer._online, steps)))


def can_have_a_lane(trainer: Trainer) -> bool:
    """A simulator with streams of its own, as Warp and JAX have, may count on torch's default one."""
    return trainer.env is None or trainer.env.capturable or isinstance(trainer.env, HostEnv)


@torch.inference_mode(False)
def take_turns(entrants: Sequence[Entrant], signals: Signals, shows_progress: bool) -> dict[int, BaseException]:
    """Run each to its end, and give the errors of those that failed, by their places.

    The caller catches the `signals`, and calls `leave` afterwards. One that comes ends every run, each with its save.
    """
    endings, whole = dict[int, BaseException](), Phase("steps", sum(each.length for each in entrants))
    with ExitStack() as at_the_end:
        bar = at_the_end.enter_context(ProgressBar(whole, whole.horizon, shows_progress, {}))
        queue = deque((place, each.turns, _enter(each, signals, at_the_end)) for place, each in enumerate(entrants))
        while queue:
            place, turns, lane = queue[0]
            # A turn may read from the GPU, and would then hold up all the others.
            if len(queue) > 1 and lane is not None and lane.is_busy():
                queue.rotate(-1)
                continue
            try:
                with nullcontext() if lane is None else lane.turn():
                    whole.done += next(turns)
            except (StopIteration, GivenUp):
                queue.popleft()
            except BaseException as error:
                if not isinstance(error, Exception):
                    if signals.received:  # a third Ctrl-C, which waits for no save
                        raise
                    signals.received = signal.SIGINT  # a hook is ending the program, so the others save first
                endings[place] = error
                queue.popleft()
            else:
                queue.rotate(-1)
                bar.advance()
    return dict(sorted(endings.items()))


def leave(signals: Signals, endings: dict[int, BaseException]) -> dict[int, Exception]:
    """Raise whatever ends the whole program. If nothing does, give the errors that have ended only their own runs."""
    failures = {place: error for place, error in endings.items() if isinstance(error, Exception)}
    for place in endings.keys() - failures.keys():
        raise endings[place]
    signals.leave()
    return failures


def failure_of(failures: dict[int, Exception], names: Sequence[str]) -> FailedRunsError:
    """`names` has one for every run. The first failure is the cause, so that its traceback is shown."""
    lines = [f"{names[place]}: {type(error).__name__}: {error}" for place, error in failures.items()]
    if unnamed := list(failures)[_MOST_NAMED:]:
        lines[_MOST_NAMED:] = [f"Also {', '.join(names[place] for place in unnamed)}."]
    others = ", and the rest went on to their ends" * (len(failures) < len(names))
    error = FailedRunsError("\n".join([f"{len(failures)} of {len(names)} runs failed{others}.", *lines]), failures)
    error.__cause__ = next(iter(failures.values()))
    return error


def _enter(entrant: Entrant, signals: Signals, at_the_end: ExitStack) -> Lane | None:
    trainer, lane = entrant.trainer, None
    at_the_end.enter_context(trainer._loop.among_others(signals))
    at_the_end.callback(entrant.turns.close)
    if trainer.device.type == "cuda" and can_have_a_lane(trainer):
        at_the_end.callback((lane := Lane(trainer.device)).close)
    return lane
