"""Makes a background thread stand back for a moment, whatever it is doing, so that another has Python to itself.

Each of torch's operations lets go of the interpreter's lock, and must then wait for any busy thread to let go of it
in turn. That makes a small network several times slower, however many cores there are.
"""

import importlib.util
import queue
import sys
import threading
import weakref
from types import CodeType
from typing import Any

_LONGEST_PAUSE = 0.25  # seconds; the thread may have stopped with a lock that the other one needs, such as an import's
_LIBRARIES = ("hotloop", "torch", "numba", "llvmlite", "triton")  # in which the background spends its time
_NAME, _SPARE_TOOL_IDS = "hotloop", (4, 3)


class RightOfWay:
    """While one thread is in here, another that has called `respect` stops at its next call of a Python function."""

    def __init__(self) -> None:
        self._is_claimed = self._is_awaited = False
        self._released = queue.SimpleQueue[None]()  # unlike a lock, Ctrl-C cannot leave it taken

    def __enter__(self) -> None:
        self._is_claimed = True

    def __exit__(self, *exception: object) -> None:
        self._is_claimed = False
        if self._is_awaited:
            self._released.put(None)

    def respect(self) -> None:
        if _monitor.is_available:
            _monitor.add(self)
        elif sys.gettrace() is None:  # Python has room for one, and a debugger comes first
            sys.settrace(self.stand_back)

    def close(self) -> None:
        """Once the thread that respected it has ended."""
        _monitor.remove(self)

    def stand_back(self, *_: object) -> None:
        if self._is_claimed:
            self._is_awaited = True
            try:
                while self._is_claimed:
                    self._released.get(timeout=_LONGEST_PAUSE)
            except queue.Empty:
                self._is_claimed = False
            self._is_awaited = False


class _Monitor:
    """From Python 3.12 on, tracing one thread halves the speed of all. Monitoring can leave the user's code alone."""

    def __init__(self) -> None:
        self._api: Any = getattr(sys, "monitoring", None)
        self._thread, self._users, self._lock = threading.local(), weakref.WeakSet[RightOfWay](), threading.Lock()
        self._folders: tuple[str, ...] = ()

    @property
    def is_available(self) -> bool:
        return self._api is not None and self._tool() is not None

    def add(self, right_of_way: RightOfWay) -> None:
        """For the calling thread."""
        self._thread.respected = right_of_way
        specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
        self._folders = tuple(folder for spec in specs for folder in spec.submodule_search_locations or ())
        with self._lock:
            self._users.add(right_of_way)
            if self._api.get_tool(tool := self._tool()) is None:
                self._api.use_tool_id(tool, _NAME)
            self._api.register_callback(tool, self._api.events.PY_START, self._on_call)
            self._api.set_events(tool, self._api.events.PY_START)

    def remove(self, right_of_way: RightOfWay) -> None:
        with self._lock:
            if set(self._users) == {right_of_way}:
                self._api.set_events(self._tool(), self._api.events.NO_EVENTS)
            self._users.discard(right_of_way)

    def _tool(self) -> int | None:
        owners = {self._api.get_tool(tool): tool for tool in _SPARE_TOOL_IDS}
        return owners.get(_NAME, owners.get(None))

    def _on_call(self, code: CodeType, offset: int) -> object:
        if not code.co_filename.startswith(self._folders):
            return self._api.DISABLE
        if (respected := self._thread.__dict__.get("respected")) is not None:
            respected.stand_back()
        return None


_monitor = _Monitor()
