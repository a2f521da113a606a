"""Torch's operations along an axis, as loops. Floats are summed in float64, so that long sums lose nothing."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hotloop.graphs.native.elementwise import Arguments
from hotloop.graphs.native.loops import C_TYPES, Loop

Rule: TypeAlias = Callable[[Arguments, Any], list[Loop] | None]


def _axes(x: Tensor, dims: Any) -> list[int]:
    if dims is None or dims == [] or not x.dim():
        return list(range(x.dim()))
    return sorted(dim % x.dim() for dim in ([dims] if isinstance(dims, int) else dims))


def _with_axes(reduced: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    """As `keepdim` would have left it."""
    for axis in axes if reduced.dim() < x.dim() else ():
        reduced = reduced.unsqueeze(axis)
    return reduced


def _reduction(code: str, only_if: Callable[[Arguments, Tensor], bool] = lambda given, out: True) -> Rule:
    """In `code`, T is the type of x, and Sum is the type to add in."""

    def rule(given: Arguments, out: Any) -> list[Loop] | None:
        if not isinstance(out, Tensor) or "other" in given or given.get("dim") == [] or not only_if(given, out):
            return None
        x = given["self"]
        axes = _axes(x, given.get("dim"))
        types = f"using T = {C_TYPES[x.dtype]}; using Sum = {'double' if out.is_floating_point() else 'int64_t'};"
        operands = {"out": _with_axes(out, x, axes), "x": x, "count": math.prod(x.shape[axis] for axis in axes)}
        return [Loop(f"{types} {code}", operands, axes)]

    return rule


def _extreme(function: str) -> Rule:
    return _reduction(f"T best = 0; $each best = $position ? {function}(best, $x) : $x; $out = best;")


def _place_of_extreme(sign: str) -> Rule:
    """The first of equals wins, and NaN beats any number."""
    is_better = f"!$position || $x {sign} best || ($x != $x && best == best)"
    keep = "best = wins ? $x : best; place = wins ? $position : place;"
    return _reduction(f"T best = 0; int64_t place = 0; $each {{ bool wins = {is_better}; {keep} }} $out = place;")


def _keeps_values(given: Arguments, out: Tensor) -> bool:
    """With a `dtype`, torch converts each value before it adds."""
    return given.get("dtype") is None or out.dtype in (given["self"].dtype, torch.float64, torch.int64)


def _dot(other: str) -> Rule:
    def rule(given: Arguments, out: Tensor) -> list[Loop] | None:
        x = given["self"]
        code = "double total = 0; $add_up $x * $y; $out = total;"
        loop = Loop(code, {"out": out[..., None], "x": x, "y": given[other]}, [x.dim() - 1])
        return [loop] if out.is_floating_point() else None

    return rule


def _along_an_axis(code: str, **inputs: str) -> Rule:
    """For floats, and results of the inputs' shape. `inputs` gives each one's name among the arguments."""

    def rule(given: Arguments, out: Tensor) -> list[Loop] | None:
        operands = {name: given[argument] for name, argument in inputs.items()}
        if not out.is_floating_point() or {x.dtype for x in operands.values()} != {out.dtype}:
            return None
        return [Loop(f"using T = {C_TYPES[out.dtype]}; {code}", {"out": out, **operands}, _axes(out, given["dim"]))]

    return rule


_LAYER_NORM = """
double total = 0; $add_up $x;
float mean = $mean = total / $count;
total = 0; $add_up ($x - mean) * ($x - mean);
float scale = $scale = 1 / sqrt_of(total / $count + $eps);
$each_at_once $out = ($x - mean) * scale * (float)$weight + (float)$bias;
"""
_NORMALIZED, _INNER_GRADIENT = "(($x - $mean) * $scale)", "($gradient * (float)$weight)"
_LAYER_NORM_BACKWARD = f"""
double total = 0; $add_up {_INNER_GRADIENT};
float mean = total / $count;
total = 0; $add_up {_INNER_GRADIENT} * {_NORMALIZED};
float along = total / $count;
$each_at_once $out = ({_INNER_GRADIENT} - mean - {_NORMALIZED} * along) * $scale;
"""


def _layer_norm_operands(given: Arguments, mean: Tensor, scale: Tensor) -> tuple[dict[str, Any], list[int]]:
    x, shape = given["input"], given["normalized_shape"]
    weight, bias = (default if given[name] is None else given[name] for name, default in (("weight", 1), ("bias", 0)))
    operands = {"x": x, "mean": mean, "scale": scale, "weight": weight, "bias": bias, "count": math.prod(shape)}
    return operands, list(range(x.dim() - len(shape), x.dim()))


def _layer_norm(given: Arguments, results: tuple[Tensor, ...]) -> list[Loop] | None:
    operands, axes = _layer_norm_operands(given, *results[1:])
    loop = Loop(_LAYER_NORM, {"out": results[0], **operands, "eps": given["eps"]}, axes)
    return [loop] if results[0].dtype == torch.float32 else None


def _layer_norm_backward(given: Arguments, results: tuple[Tensor | None, ...]) -> list[Loop] | None:
    operands, axes = _layer_norm_operands(given, given["mean"], given["rstd"])
    operands["gradient"], rows = given["grad_out"], range(axes[0])
    over_rows = "double total = 0; $add_up $gradient {}; $out = total;"
    work = (_LAYER_NORM_BACKWARD, axes), (over_rows.format(f"* {_NORMALIZED}"), rows), (over_rows.format(""), rows)
    pairs = zip(work, results, strict=True)
    loops = [Loop(code, {"out": out, **operands}, inner) for (code, inner), out in pairs if out is not None]
    return loops if given["input"].dtype == torch.float32 else None


_SUM = "Sum total = 0; $add_up (Sum)$x;"
_SOFTMAX = "T top = -INFINITE, total = 0; $each top = larger(top, $x); $add_up exponential($x - top);"

REDUCTIONS: dict[str, Rule] = {
    "sum": _reduction(f"{_SUM} $out = total;", _keeps_values),
    "mean": _reduction(f"{_SUM} $out = total / $count;", _keeps_values),
    "linalg_vector_norm": _reduction(
        "Sum total = 0; $add_up (Sum)$x * $x; $out = sqrt_of(total);", lambda x, out: x["ord"] == 2
    ),
    "any": _reduction("int total = 0; $each total |= $x != 0; $out = total;"),
    "all": _reduction("int total = 1; $each total &= $x != 0; $out = total;"),
    **dict.fromkeys(("max", "amax"), _extreme("larger")),
    **dict.fromkeys(("min", "amin"), _extreme("smaller")),
    "argmax": _place_of_extreme(">"),
    "argmin": _place_of_extreme("<"),
    "dot": _dot("tensor"),
    "mv": _dot("vec"),
    "cumsum": _along_an_axis("double total = 0; $each $out = total += $x;", x="self"),
    "cumprod": _along_an_axis("double total = 1; $each $out = total *= $x;", x="self"),
    "_softmax": _along_an_axis(f"{_SOFTMAX} $each_at_once $out = exponential($x - top) / total;", x="self"),
    "_log_softmax": _along_an_axis(
        f"{_SOFTMAX} T shift = log_of(total); $each_at_once $out = $x - top - shift;", x="self"
    ),
    "_softmax_backward_data": _along_an_axis(
        "T total = 0; $add_up $gradient * $y; $each_at_once $out = $y * ($gradient - total);",
        gradient="grad_output",
        y="output",
    ),
    "_log_softmax_backward_data": _along_an_axis(
        "T total = 0; $add_up $gradient; $each_at_once $out = $gradient - exponential($y) * total;",
        gradient="grad_output",
        y="output",
    ),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
