"""Optional packages, imported on first use."""

import importlib
from typing import Any

from hotloop.errors import MissingExtraError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{purpose} needs the {extra} extra ({error}). In the hotloop folder, run: pip install ".[{extra}]"'
        ) from None
