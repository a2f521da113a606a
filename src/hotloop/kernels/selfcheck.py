"""Checking a back end against the reference, on the device that it will run on."""

import torch
from torch import Tensor

from hotloop.kernels import reference
from hotloop.kernels.layout import Ending, Kernels, Lanes, Overwritten, SumTree


def disagreement(kernels: Kernels, device: torch.device) -> str | None:
    """The name of the first result that differs from the reference's, or None."""
    found, expected = exercise(kernels, device), exercise(reference, torch.device("cpu"))
    for name, want in expected.items():
        got = found[name].cpu()
        if not (torch.allclose(got, want, rtol=1e-5, atol=1e-6) if want.is_floating_point() else got.equal(want)):
            return name
    return None


def exercise(
    kernels: Kernels, device: torch.device, lanes: int = 300, length: int = 130, rows: int = 1000, seed: int = 0
) -> dict[str, Tensor]:
    """Run every kernel on seeded input with repeated, stale and non-finite rows, and give all the results."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=dtype).to(device)

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def with_nans(values: Tensor) -> Tensor:
        return torch.where(uniform(len(values)) < 0.05, torch.nan, values)

    capacity = lanes * length
    tree, ring = SumTree.zeros(capacity, device), Lanes.zeros(lanes, length, device)
    faults, counter, beta = zeros(dtype=torch.int64), zeros(1, dtype=torch.int64), zeros() + 0.4
    ring.heads.fill_(length - 2)
    nothing, _ = kernels.draw_uniform(ring, uniform(rows, dtype=torch.float64), faults)
    for step in range(4):
        ending = Ending(with_nans(uniform(lanes)), uniform(lanes) < 0.1, uniform(lanes) < 0.1, uniform(lanes) < 0.9)
        slots = torch.stack(kernels.append(ring, tree if step else None, ending, 2, faults))

    indices, _ = kernels.draw(tree, uniform(rows, dtype=torch.float64), beta, faults)
    shaping = torch.tensor([1e-6, 0.6], dtype=torch.float64, device=device)
    stale = Overwritten(capacity, counter + 2 * capacity - 3, counter + 2 * capacity + capacity // 4)
    for count in (rows, min(rows, 8)):
        kernels.write(tree, indices[-count:].clone(), with_nans(40 * uniform(count) - 20), shaping, stale, faults)
    indices, weights = kernels.draw(tree, uniform(rows, dtype=torch.float64), beta, faults)
    returns, discounts, ends = kernels.look_ahead(ring, indices, 3, 0.9)
    uniform_indices, ones = kernels.draw_uniform(ring, uniform(rows, dtype=torch.float64), faults)

    drawn = {"indices": indices, "weights": weights, "returns": returns, "discounts": discounts, "ends": ends}
    drawn |= {"uniform indices": uniform_indices, "uniform weights": ones, "indices of an empty ring": nothing}
    results = {**ring._asdict(), **tree._asdict(), "slots": slots, "faults": faults, **drawn}
    return {name: value for name, value in results.items() if isinstance(value, Tensor)}
