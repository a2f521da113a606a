"""Checks that the fused kernels of any device must pass. The references are float64, or torch's own optimiser."""

import itertools
import math

import torch

from hotloop.kernels.adam import AdamGroup, AdamRule
from hotloop.kernels.mlp import FUNCTIONS, Activation, Architecture, Norm, fused_mlp, parameter_shapes, plain_mlp
from hotloop.losses import generalized_advantages

WIDTHS = [(1, 1), (3, 2, 1), (5, 67, 31, 3), (70, 16, 48, 17), (4, 9, 8, 7, 6, 5, 4, 3, 2)]
ROWS = [1, 2, 5, 17, 64, 131]
NON_FINITE = [math.nan, math.inf, -math.inf]


def networks():
    """Every activation with every place for LayerNorm, alone and as an ensemble, at sizes that take turns."""
    kinds = itertools.product(Activation, Norm, (None, 3))
    sizes = zip(itertools.cycle(WIDTHS), itertools.cycle([*ROWS, 3]))
    return [(Architecture(widths, *kind), rows) for kind, (widths, rows) in zip(kinds, sizes, strict=False)]


def elu(x):
    """At NaN, the slope of torch's own is 1 or NaN, by where in a vector the value falls."""
    return torch.where(x <= 0, x.clamp(max=0).expm1(), x)


def check_mlp(kernels, network, rows, device="cpu", spoils=None):
    """`spoils` names what gets one value that is not finite: the "inputs", a "weight", or the outputs' "gradient"."""
    torch.manual_seed(rows)
    leading = (network.members,) if network.members and rows % 2 else ()
    x = torch.randn(*leading, network.widths[0], 2 * rows).mT[..., ::2, :]  # neither axis is contiguous
    parameters = [torch.randn(shape) / 2 for shape in parameter_shapes(network).values()]
    given = torch.randn(*filter(None, [network.members]), rows, network.widths[-1])
    if spoils:
        spoiled = {"inputs": x, "weight": parameters[0], "gradient": given}[spoils[0]]
        spoiled[(-1,) * spoiled.dim()] = spoils[1]

    def results(run, **kind):
        inputs = [each.to(**kind).detach().requires_grad_() for each in (x, *parameters)]
        outputs = run(inputs[1:], inputs[0])
        with torch.no_grad():
            unsaved = run(inputs[1:], inputs[0])
        found = outputs, unsaved, *torch.autograd.grad(outputs, inputs, given.to(**kind), retain_graph=True)
        found += torch.autograd.grad(outputs, inputs[:1], given.to(**kind))
        return [each.detach().cpu().double() for each in found]

    def plain(parameters, x):
        activation = elu if network.activation == Activation.ELU else FUNCTIONS[network.activation][0]
        return plain_mlp(network, activation, parameters, x)

    found = results(lambda *inputs: fused_mlp(kernels, network, *inputs), device=device)
    exact, rounded = results(plain, dtype=torch.float64), results(plain, dtype=torch.float32)
    for number, (got, want, torchs) in enumerate(zip(found, exact, rounded, strict=True)):
        is_finite = want.isfinite()
        assert got.isfinite().equal(is_finite), (network, rows, spoils, number)
        if is_finite.any():  # within rounding: a few times torch's own error, or a hundred units in the last place
            allowed = 8 * (torchs - want)[is_finite].abs().max() + 1e-5 * (want[is_finite].abs().max() + 0.1)
            assert (got - want)[is_finite].abs().max() <= allowed, (network, rows, spoils, number)


def check_adam(step, sizes, clips_each_group, device="cpu"):
    torch.manual_seed(0)
    theirs = [torch.randn(size, requires_grad=True) for size in sizes]
    decays, factors = [0.1, 0.0, 0.2], [1.0, 0.5, 2.0]
    settings = [
        {"params": [x], "lr": 0.01 * f, "weight_decay": d} for x, f, d in zip(theirs, factors, decays, strict=False)
    ]
    optimizer = torch.optim.AdamW(settings[:2], betas=(0.9, 0.999), eps=1e-6)  # a third group stands still
    lr, steps, norm = (torch.tensor(x, device=device) for x in (0.01, 0.0, 0.0))
    failures = torch.zeros((), dtype=torch.int64, device=device)
    groups = [
        AdamGroup(
            x.detach().to(device, copy=True), *torch.zeros(3, len(x), device=device), lr if i < 2 else None, *pair
        )
        for i, (x, *pair) in enumerate(zip(theirs, factors, decays, strict=False))
    ]
    for event in ("large", math.nan, "small", "flagged", math.inf, "large"):
        for x, group in zip(theirs, groups, strict=True):
            x.grad = torch.randn_like(x) * (1e-3 if event == "small" else 3)
            group.gradient.copy_(x.grad)
        if isinstance(event, float):
            groups[-1].gradient[-1] = event
        flag = None if event == "small" else torch.tensor(event == "flagged", device=device)
        step(groups, AdamRule(0.9, 0.999, 1e-6, 2.0, clips_each_group), steps, failures, flag, norm)
        if event in ("large", "small"):
            torch.testing.assert_close(
                norm.cpu(), torch.cat([x.grad for x in theirs]).double().norm().float(), rtol=1e-5, atol=0
            )
            for together in [[x] for x in theirs] if clips_each_group else [theirs]:
                torch.nn.utils.clip_grad_norm_(together, 2.0)
            optimizer.step()
        torch.testing.assert_close([group.weights.cpu() for group in groups], theirs, rtol=0, atol=2e-6)
    assert (steps.item(), failures.item()) == (3, 2)


def check_advantages(kernels, steps, lanes, lam, device="cpu"):
    torch.manual_seed(0)
    reward, value, next_value = torch.randn(3, steps, lanes)
    terminated, truncated = torch.rand(2, steps, lanes) < 0.1
    next_value[terminated] = math.nan  # which must not be read
    reward[-1, 0] = math.inf  # which must stay in its episode
    rollout, result = (
        (reward, value, next_value, terminated, terminated | truncated),
        torch.empty(steps, lanes, device=device),
    )
    kernels.advantages(result, [x.to(device) for x in rollout], 0.9, lam)
    torch.testing.assert_close(result.cpu(), generalized_advantages(*rollout, gamma=0.9, lam=lam), rtol=1e-5, atol=1e-5)
