"""Writing a dataset in Minari's HDF5 layout."""

import json
import re
import tempfile
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.data.checks import parsing
from hotloop.data.formats.minari import MAIN_FILE, METADATA, OWN_KEY, root
from hotloop.data.formats.minari_spaces import is_jpeg, to_minari
from hotloop.data.request import Contents
from hotloop.data.slots import Slots
from hotloop.errors import DatasetError
from hotloop.replay.on_disk import in_memory
from hotloop.spaces.structure import space_tree
from hotloop.trees import Tree, tree_leaves, tree_map

# Minari opens only the versions that it knows, so a dataset claims an older one where that can read it.
LAYOUT_VERSION, RAW_IMAGES_VERSION = "0.5.3", "0.5.4"
CHUNK_BYTES = 2**20


def write_minari(folder: Path, contents: Contents) -> None:
    """Both files are written in full before either replaces an earlier save's."""
    data = folder / "data"
    with parsing(f"The {METADATA} there"):
        is_own = (data / METADATA).exists() and OWN_KEY in json.loads((data / METADATA).read_bytes())
        if not is_own and any((data / name).exists() for name in (METADATA, MAIN_FILE)):
            raise DatasetError("It holds a dataset that hotloop did not write. Choose another folder.")
    try:
        data.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as draft:
            _write_episodes(Path(draft, MAIN_FILE), contents.slots)
            metadata = _metadata(folder, contents, Path(draft, MAIN_FILE).stat().st_size)
            Path(draft, METADATA).write_text(json.dumps(metadata), "utf-8")
            for name in (MAIN_FILE, METADATA):
                Path(draft, name).replace(data / name)
    except (OSError, RuntimeError) as error:  # HDF5 reports a full disk as either
        raise DatasetError(f"It cannot be written ({error}). Free some space, or choose another folder.") from None


def _write_episodes(path: Path, slots: Slots) -> None:
    import h5py  # here, so that importing hotloop stays quick

    reward = np.zeros(len(slots.live), np.float32) if slots.reward is None else slots.reward
    truncated = np.append(~slots.live[1:], False) & ~slots.terminal
    steps = {"actions": slots.action, "rewards": reward, "terminations": slots.terminal, "truncations": truncated}
    with h5py.File(path, "w", libver=("v110", "v110")) as file:  # this version checksums its own structure
        start = 0
        for number, final in enumerate(np.flatnonzero(~slots.live).tolist()):
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=final - start)
            obs = in_memory(tree_map(itemgetter(slice(start, final + 1)), slots.obs))
            _write_tree(group, {"observations": obs}, slice(None))
            _write_tree(group, steps, slice(start, final))
            start = final + 1


def _write_tree(group: Any, tree: Tree, rows: slice) -> None:
    parts = tree if isinstance(tree, dict) else {f"_index_{i}": part for i, part in enumerate(tree)}
    for key, part in parts.items():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise DatasetError(f"HDF5 cannot hold the key {key!r}. Rename it to a word without '/'.")
        if isinstance(part, np.ndarray):
            values = part[rows]
            chunk = min(len(values), max(1, CHUNK_BYTES // values[:1].nbytes)), *values.shape[1:]
            group.create_dataset(key, data=values, chunks=chunk, fletcher32=True)
        else:
            _write_tree(group.create_group(key), part, rows)


def _metadata(folder: Path, contents: Contents, size: int) -> dict[str, Any]:
    _, slots, observation_space, action_space, env_spec, infers_bounds = contents
    assert observation_space is not None and action_space is not None
    own: dict[str, Any] = {"has_rewards": slots.reward is not None, "infers_bounds": infers_bounds}
    if slots.reward is not None and (finals := slots.reward[~slots.live]).any():
        own["final_rewards"] = finals.tolist()
    has_images = any(map(is_jpeg, tree_leaves([space_tree(observation_space), space_tree(action_space)])))
    return {
        "dataset_id": _dataset_id(folder.resolve()),
        "minari_version": RAW_IMAGES_VERSION if has_images else LAYOUT_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": int((~slots.live).sum()),
        "total_steps": int(slots.live.sum()),
        "dataset_size": round(size / 1e6, 1),
        "observation_space": json.dumps(to_minari(observation_space)),
        "action_space": json.dumps(to_minari(action_space)),
        **({"env_spec": env_spec} if env_spec else {}),
        OWN_KEY: own,
    }


def _dataset_id(folder: Path) -> str:
    base = root().resolve()
    name = re.sub(r"[^-\w/]", "_", folder.relative_to(base).as_posix() if base in folder.parents else folder.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
