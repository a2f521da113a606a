"""Where a dataset came from, as JSON values that a checkpoint can hold, and a hash of what it holds.

An origin is `{"path", "options", "env"}` for a file, `{"episodes", "of"}` for some of another's episodes,
`{"clipped", "of"}`, or `{"joined", "rewards"}`. A dataset that came from arrays or through a
user's function has none.
"""

import hashlib
from typing import Any, TypeAlias

import numpy as np

from hotloop.replay.on_disk import Column, DiskRows
from hotloop.trees import Tree, tree_items

Origin: TypeAlias = dict[str, Any]


def paths_in(origin: Origin) -> list[str]:
    if "path" in origin:
        return [origin["path"]]
    parts = origin["joined"] if "joined" in origin else [origin["of"]]
    return list(dict.fromkeys(path for part in parts for path in paths_in(part)))


def moved(origin: Origin, path: str) -> Origin:
    """For an origin with one path."""
    if "path" in origin:
        return origin | {"path": path}
    if "joined" in origin:
        return origin | {"joined": [moved(part, path) for part in origin["joined"]]}
    return origin | {"of": moved(origin["of"], path)}


def content_hash(tree: Tree) -> str:
    """SHA-256 of arrays, and of the files behind any rows on disk. It does not depend on where those lie."""
    known: dict[Column, str] = {}

    def hashed(tree: Tree) -> str:
        digest = hashlib.sha256()
        for path, x in tree_items(tree):
            if isinstance(x, DiskRows):
                known.update({column: hashed(column.fingerprint()) for column in x.columns if column not in known})
                x = hashed((x.index, [known[column] for column in x.columns]))
            if isinstance(x, np.ndarray):
                digest.update(f"{path!r} {x.dtype} {x.shape}".encode())
                digest.update(np.ascontiguousarray(x).data)
            else:
                digest.update(f"{path!r} {x!r}".encode())
        return digest.hexdigest()

    return hashed(tree)
