"""Trees: an array, None, or dicts and tuples of trees. Observations, actions and carries are trees."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor

Tree: TypeAlias = Any


def tree_map(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `fn` to each leaf of `tree`, with the leaves at the same place in `others`."""
    if type(tree) is Tensor:
        return fn(tree, *others)
    if tree is None:
        return None
    if type(tree) is dict and not others:  # the common case, without a call per leaf
        return {key: fn(part) if type(part) is Tensor else tree_map(fn, part) for key, part in tree.items()}
    if isinstance(tree, dict):
        return {key: tree_map(fn, part, *[other[key] for other in others]) for key, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        parts = [tree_map(fn, *branches) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return fn(tree, *others)


def tree_items(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `obs/camera`."""
    if isinstance(tree, dict | tuple | list):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        for key, part in zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True):
            yield from tree_items(part, f"{path}/{key}" if path else str(key))
    elif tree is not None:
        yield path, tree


def tree_leaves(tree: Tree) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def tree_copy(target: Tree, source: Tree) -> None:
    tree_map(Tensor.copy_, target, source)
