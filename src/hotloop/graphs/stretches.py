"""Sorting a tape into as few stretches as it allows: operations to fuse, and then kernels that run as they are."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from hotloop.graphs.tape import Operation, storages, written_by
from hotloop.trees import tree_leaves


class Stretch(NamedTuple):
    fused: list[Operation]
    kernels: list[Operation]


def stretches(tape: list[Operation]) -> list[Stretch]:
    """Kernels keep their order, and run as early as they can. The rest waits until it is needed."""
    work = [operation for operation in tape if not _only_renames(operation)]
    numbers = dict(zip(map(id, work), _stretch_numbers(work), strict=True))
    found = [Stretch([], []) for _ in range(max(numbers.values(), default=-1) + 1)]
    made_in: dict[int, Stretch] = {}  # by storage
    for operation in tape:
        if id(operation) not in numbers:
            for stretch in filter(None, map(made_in.get, storages(operation.result))):
                stretch.fused.append(operation)
        elif operation.is_fusable:
            found[numbers[id(operation)]].fused.append(operation)
            made_in |= dict.fromkeys(operation.made(), found[numbers[id(operation)]])
        else:
            found[numbers[id(operation)]].kernels.append(operation)
    return found


def _stretch_numbers(work: list[Operation]) -> list[int]:
    predecessors, numbers = _predecessors(work), list[int]()
    for operation, earlier in zip(work, predecessors, strict=True):
        # What is fused after a kernel begins the next stretch.
        numbers.append(
            max((numbers[i] + (operation.is_fusable and not work[i].is_fusable) for i in earlier), default=0)
        )

    last = max((number for number, operation in zip(numbers, work, strict=True) if operation.is_fusable), default=0)
    latest = [last] * len(work)
    for i in reversed(range(len(work))):
        if work[i].is_fusable and not _shrinks(work[i]):
            numbers[i] = latest[i]
        for earlier_one in predecessors[i]:
            latest[earlier_one] = min(latest[earlier_one], numbers[i])
    return numbers


def _predecessors(work: list[Operation]) -> list[set[int]]:
    """For each operation, the places of those that it must follow."""
    writer: dict[int, int] = {}  # by storage, like the next
    readers: defaultdict[int, set[int]] = defaultdict(set)
    found, last_kernel = [], set[int]()
    for i, operation in enumerate(work):
        memory, written = operation.memory(), _written(operation)
        earlier = {writer[address] for address in memory if address in writer}
        for address in written:
            earlier |= readers.pop(address, set())
            writer[address] = i
        for address in memory - written:
            readers[address].add(i)
        if not operation.is_fusable:
            earlier, last_kernel = earlier | last_kernel, {i}
        found.append(earlier)
    return found


def _shrinks(operation: Operation) -> bool:
    """A sum, or a choice of rows. If it waited, its larger input would have to be kept for it."""
    inputs, results = (
        [x.numel() for x in tree_leaves(tree) if isinstance(x, Tensor)] for tree in (operation[1:3], operation.result)
    )
    return 0 < sum(results) < max(inputs, default=0)


def _written(operation: Operation) -> set[int]:
    return operation.made() | storages(list(written_by(*operation[:3])))


def _only_renames(operation: Operation) -> bool:
    """Some views are not declared as such."""
    return operation.is_view or bool(operation.is_fusable and storages(operation.result) and not _written(operation))
