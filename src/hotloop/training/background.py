"""A thread that works off a learner's steps in order, and that stands back whenever the user's thread needs Python."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from hotloop.graphs.cuda import background_workers
from hotloop.training.right_of_way import RightOfWay


class Background:
    """A job that fails does not hold up the next. Its error is kept until `raise_failure`."""

    def __init__(self) -> None:
        self.right_of_way = RightOfWay()
        self._pool = ThreadPoolExecutor(1, "hotloop learner", self.right_of_way.respect)
        self._thread = self._pool.submit(threading.current_thread).result()
        self._jobs: deque[Future[None]] = deque()
        self._submitted = self._finished = 0  # each is counted by one thread
        self._failures: deque[BaseException] = deque()
        background_workers.add(self)

    @property
    def backlog(self) -> int:
        """Jobs that are waiting or running."""
        return max(0, self._submitted - self._finished)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, job: Callable[[], None]) -> None:
        self._submitted += 1
        self._jobs.append(self._pool.submit(contextvars.copy_context().run, self._run, job))

    def wait(self, most_left: int = 0) -> None:
        """In a job, all earlier ones are done already."""
        while not self.is_current and self._jobs and (len(self._jobs) > most_left or self._jobs[0].done()):
            self._jobs[0].result()
            self._jobs.popleft()

    def raise_failure(self) -> None:
        if self._failures and not self.is_current:
            raise self._failures.popleft()

    def stop(self) -> None:
        """Finish the running job, and drop those that wait."""
        self._pool.shutdown(cancel_futures=True)
        self._jobs.clear()
        self._submitted = self._finished
        self.right_of_way.close()
        background_workers.discard(self)

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            if not self._failures:  # later ones are most likely the same again
                error.add_note("This happened in the learner's background thread, at a step that was added earlier.")
                self._failures.append(error)
        finally:
            self._finished += 1
