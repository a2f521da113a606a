"""What hotloop raises and warns with. Every message names the cause and the remedy."""

import inspect
import warnings

_LIBRARIES = {"hotloop", "torch", "contextlib"}


class HotloopError(Exception):
    """The base of every error that hotloop raises on purpose."""


class SettingError(HotloopError, ValueError):
    """A setting is out of range, or contradicts another."""


class UnknownSettingError(SettingError, TypeError):
    """A setting does not exist."""


class SpaceError(HotloopError, ValueError):
    """A space is not supported, or a value does not belong to its space."""


class FieldError(HotloopError, ValueError):
    """A field is missing, unknown or misshapen."""


class SlotError(HotloopError, IndexError):
    """An index names no stored row."""


class EmptyReplayError(HotloopError, RuntimeError):
    """There is nothing to sample."""


class CapacityError(HotloopError, MemoryError):
    """The storage asked for does not fit in memory."""


class DeviceError(HotloopError, RuntimeError):
    """A device is absent, or is not the one that an object was built on."""


class CaptureError(HotloopError, RuntimeError):
    """A function does something that a CUDA graph cannot repeat."""


class NonFiniteError(HotloopError, FloatingPointError):
    """A NaN or an infinity was met, and was kept out of the weights and the replay."""


class EnvError(HotloopError, RuntimeError):
    """An environment cannot be built, or has failed."""


class CheckpointError(HotloopError, RuntimeError):
    """Saved state is damaged, is not hotloop's, is too new, or cannot be written."""


class ChangeError(SettingError, CheckpointError):
    """A saved run cannot go on with a changed setting."""


class DatasetError(HotloopError, ValueError):
    """A dataset is damaged, of an unknown layout, or does not fit its environment."""


class PlanningError(HotloopError, ValueError):
    """A model or a reward gives the wrong shapes, or lacks a gradient that is needed."""


class MissingExtraError(HotloopError, ImportError):
    """An optional package is not installed."""


class RankError(HotloopError, RuntimeError):
    """The processes of one run disagree, or one of them is lost."""


class CompileError(HotloopError, RuntimeError):
    """A step cannot be compiled on this machine."""


class FailedRunsError(HotloopError, RuntimeError):
    """Some of the runs that trained together have failed.

    Args:
        message: The text of the error.
        failures: The error of each failed run, by its index among the runs. None means an empty dict.

    Attributes:
        failures: A dict from the index of each failed run to its error.
    """

    def __init__(self, message: str, failures: dict[int, Exception] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


class HotloopWarning(UserWarning):
    """The category of every warning that hotloop gives."""


def warn(message: str) -> None:
    """The warning points at the user's line, which is the nearest one outside hotloop and torch."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, HotloopWarning, stacklevel=level)


class Warnings(set[object]):
    """The subjects that have been warned of, so that each warning is given only once."""

    def once(self, subject: object, message: str) -> None:
        if subject not in self:
            self.add(subject)
            warn(message)
