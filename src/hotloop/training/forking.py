"""Training in a forked process, whose results then go into the caller's own trainer."""

import os
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, NoReturn

import torch

from hotloop.errors import CheckpointError
from hotloop.graphs.cuda import background_workers
from hotloop.system.cores import usable_cores
from hotloop.training.handover import Handover, obstacle_to_handover
from hotloop.training.loop import ASKED, Turns, without_pause
from hotloop.training.signals import ENDING, GivenUp, Signals
from hotloop.training.trainer import Trainer
from hotloop.training.turns import training

_SECONDS_TO_LISTEN = 0.005  # in each turn
_STOP, _SAVE_AND_END = "stop", "save and end"  # what the parent may ask for


class _Ending(NamedTuple):
    """A process's last message. Before it come its counts of steps, and its warnings."""

    handover: Handover
    error: BaseException | None


def obstacle_to_forking(trainer: Trainer) -> str | None:
    """Why a process could not give exactly what `train` gives, as the end of a sentence. None if it can."""
    if sys.platform != "linux":
        return "torch can be forked safely only on Linux. hotloop sweep uses all cores anywhere."
    if torch.accelerator.is_available():
        return "torch's autograd may not survive a fork on a machine with a GPU. Train on the GPU."
    if threading.current_thread() is not threading.main_thread() or background_workers:
        return "a fork would copy the locks of the other threads that train. Call this from the main thread, alone."
    if torch.get_num_threads() > 1:
        return (
            "OpenMP's threads do not survive a fork, and one thread rounds differently from several. "
            "Call torch.set_num_threads(1) before you build the trainers."
        )
    if part := obstacle_to_handover(trainer):
        return f"what {part} does there could not be brought back. hotloop sweep uses all cores for any run."
    return None


def training_in_a_process(trainer: Trainer, steps: int | None, children: list[Connection]) -> Turns[None]:
    """`trainer.train(steps)`, once a core is free. `children` leads to the processes that run, and is kept so."""
    loop, folder, cores = trainer._loop, trainer._folder, usable_cores()
    while len(children) >= cores and not loop.reason_to_stop:
        yield 0
    if loop.reason_to_stop:
        return (yield from training(trainer, steps))  # which takes no step, and saves if it must
    if folder:  # any other run of this process must lose the folder here, before the child takes the lock
        folder.open(trainer._config(), trainer.pretrained + trainer.steps)
        folder.close()
    ending = yield from _supervise(trainer, steps, children)
    ending.handover.put_into(trainer)
    was_stopped, loop._asked_to_stop = loop.reason_to_stop == ASKED, False
    if folder:
        with suppress(CheckpointError):  # the next call says so, as it does after `train`
            folder.open(trainer._config(), trainer.pretrained + trainer.steps)
    if isinstance(ending.error, Exception):
        raise ending.error
    if ending.error is not None and loop.signals.received:
        raise GivenUp
    if ending.error is not None and not was_stopped:
        raise ChildProcessError("Its process was sent SIGTERM. The trainer holds the run as far as it came.")


def _supervise(trainer: Trainer, steps: int | None, children: list[Connection]) -> Turns[_Ending]:
    connection, childs_end = Pipe()
    with childs_end:
        process = _fork(trainer, steps, childs_end, [*children, connection])
    children.append(connection)
    try:
        with suppress(EOFError, OSError):
            return (yield from _listen(trainer, connection))
    finally:
        children.remove(connection)
        connection.close()
        os.kill(process, signal.SIGKILL)  # it has nothing left to do, unless it is being abandoned
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    raise ChildProcessError(
        f"Its process ended with {cause}, so the trainer is as it was before this call. Its checkpoint may be newer. "
        "If the memory ran out, train fewer at once."
    )


def _listen(trainer: Trainer, connection: Connection) -> Turns[_Ending]:
    loop, done, told = trainer._loop, trainer.steps, set[str]()
    while True:
        if loop.reason_to_stop and (order := _SAVE_AND_END if loop.signals.received else _STOP) not in told:
            told.add(order)
            with suppress(OSError):  # it has ended meanwhile, and its last message is waiting
                connection.send(order)
        message = connection.recv() if connection.poll(_SECONDS_TO_LISTEN) else done
        if isinstance(message, _Ending):
            return message
        if isinstance(message, int):
            before, done = done, message
            yield done - before
        else:
            warnings.warn_explicit(*message)


def _fork(trainer: Trainer, steps: int | None, parent: Connection, parents_ends: list[Connection]) -> int:
    """Signals wait until the child has handlers of its own."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()  # or the child would write what is waiting there again
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, *ENDING])
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of any thread, such as Jupyter's
            process = os.fork()
        if not process:
            _be_the_child(trainer, steps, parent, parents_ends)
        return process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _be_the_child(trainer: Trainer, steps: int | None, parent: Connection, parents_ends: list[Connection]) -> NoReturn:
    """It must never return into the caller's program, nor run that program's handlers."""
    try:
        for end in parents_ends:
            end.close()  # so that each child notices if the parent dies
        for number in (signal.SIGINT, *ENDING):  # what a terminal sends to all is left to the parent
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        trainer._loop.signals = signals = Signals()
        with signals.caught(saves=True):
            threading.Thread(target=_obey, args=[trainer, parent], daemon=True).start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            error = _train(trainer, steps, parent)
            parent.send(_Ending(Handover.of(trainer), error))
    except ConnectionError:  # the parent is gone, and the run has saved what it could
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _obey(trainer: Trainer, parent: Connection) -> None:
    with suppress(EOFError, OSError):
        while parent.recv() == _STOP:
            trainer.stop()
    os.kill(os.getpid(), signal.SIGTERM)


def _train(trainer: Trainer, steps: int | None, parent: Connection) -> BaseException | None:
    """Gives the error that ended the run, in a form that can be sent."""

    def pass_on(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
        with suppress(OSError):
            parent.send((str(message), category, filename, lineno))

    warnings.showwarning = pass_on
    trainer.on_log = lambda row: parent.send(trainer.steps)
    try:
        without_pause(training(trainer, steps))
    except BaseException as error:
        error.add_note(f"In the run's own process:\n{''.join(traceback.format_tb(error.__traceback__))}")
        try:
            return ForkingPickler.loads(ForkingPickler.dumps(error))
        except Exception:
            return RuntimeError("".join(traceback.format_exception_only(error)))
    return None
