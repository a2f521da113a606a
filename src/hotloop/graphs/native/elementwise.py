"""Torch's elementwise operations as C++ expressions. `$name` is the operation's argument of that name."""

from collections.abc import Callable
from string import Template
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hotloop.graphs.native.loops import C_TYPES, Loop

Arguments: TypeAlias = dict[str, Any]
# A function chooses an expression by the arguments and the type that is computed in, or gives None for torch's own.
Expression: TypeAlias = str | Callable[[Arguments, torch.dtype], str | None]

# These say only where a result goes, or what it looks like.
_ABOUT_THE_RESULT = {"self", "out", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_FLAGS = {"condition", "mask"}


def _only_if(expression: str, condition: Callable[[Arguments, torch.dtype], bool]) -> Expression:
    return lambda given, dtype: expression if condition(given, dtype) else None


def _for_floats(expression: str) -> Expression:
    return _only_if(expression, lambda given, dtype: dtype.is_floating_point)


def _is_safe_divisor(given: Arguments) -> bool:
    return isinstance(given["other"], int) and given["other"] > 0


def _clamp(given: Arguments, dtype: torch.dtype) -> str:
    raised = "$self" if given.get("min") is None else "larger($self, $min)"
    return raised if given.get("max") is None else f"smaller({raised}, $max)"


def _power(given: Arguments, dtype: torch.dtype) -> str | None:
    exponent = given["exponent"]
    if not isinstance(exponent, Tensor) and exponent in (1, 2, 3):
        return " * ".join(["$self"] * int(exponent))
    is_root = not isinstance(exponent, Tensor) and abs(exponent) == 0.5  # torch gives its infinities other signs
    return "power($self, $exponent)" if dtype.is_floating_point and not is_root else None


def _nan_to_num(given: Arguments, dtype: torch.dtype) -> str | None:
    if not dtype.is_floating_point or None in (given["nan"], given["posinf"], given["neginf"]):
        return None
    return "$self != $self ? $nan : $self == INFINITE ? $posinf : $self == -INFINITE ? $neginf : $self"


def _gelu(expression: str) -> Expression:
    return _only_if(expression, lambda given, dtype: given["approximate"] == "tanh" and dtype == torch.float32)


def _unreduced(expression: str) -> Expression:
    return _only_if(expression, lambda given, dtype: given["reduction"] == 0)


_ERROR = "magnitude($self - $target)"
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
EXPRESSIONS: dict[str, Expression] = {
    **{name: f"$self {sign} $other" for name, sign in COMPARISONS.items()},
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full", "full_like", "new_full"), "$fill_value"),
    **dict.fromkeys(("clone", "_to_copy"), "$self"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    **{name: _for_floats(f"{name}_of($self)") for name in ("log", "log1p", "expm1", "sqrt", "sin", "cos")},
    **{name: _for_floats(f"{name}_of($self)") for name in ("floor", "ceil")},
    "copy": "$src",
    "fill": "$value",
    "scalar_tensor": "$s",
    "where": "$condition ? $self : $other",
    "masked_fill": "$mask ? $value : $self",
    "add": "$self + $alpha * $other",
    "sub": "$self - $alpha * $other",
    "rsub": "$other - $alpha * $self",
    "mul": "$self * $other",
    "div": _only_if("$self / $other", lambda given, dtype: given.get("rounding_mode") is None),
    "remainder": _only_if("modulo($self, $other)", lambda x, dtype: dtype.is_floating_point or _is_safe_divisor(x)),
    "floor_divide": _only_if(
        "$self / $other - ($self % $other < 0)", lambda x, dtype: not dtype.is_floating_point and _is_safe_divisor(x)
    ),
    "addcmul": "$self + $value * $tensor1 * $tensor2",
    "addcdiv": "$self + $value * $tensor1 / $tensor2",
    "lerp": "between($self, $end, $weight)",
    "neg": "-$self",
    "abs": "magnitude($self)",
    "sgn": "($self > 0) - ($self < 0)",
    "sign": "($self > 0) - ($self < 0)",
    "maximum": "larger($self, $other)",
    "minimum": "smaller($self, $other)",
    "reciprocal": "1 / $self",
    "rsqrt": "1 / sqrt_of($self)",
    "pow": _power,
    "exp": "exponential($self)",
    "isnan": "$self != $self",
    "nan_to_num": _nan_to_num,
    "logical_not": "!$self",
    "logical_and": "$self && $other",
    "logical_or": "$self || $other",
    "bitwise_not": lambda given, dtype: "!$self" if dtype == torch.bool else "~$self",
    "bitwise_and": "$self & $other",
    "bitwise_or": "$self | $other",
    "bitwise_xor": "$self ^ $other",
    "relu": "$self < 0 ? 0 : $self",
    "threshold_backward": "$self <= $threshold ? 0 : $grad_output",
    "tanh": "hyperbolic_tangent($self)",
    "tanh_backward": "$grad_output * (1 - $output * $output)",
    "sigmoid": "sigmoid($self)",
    "sigmoid_backward": "$grad_output * (1 - $output) * $output",
    "silu": "$self * sigmoid($self)",
    "silu_backward": "$grad_output * silu_slope($self, sigmoid($self))",
    "gelu": _gelu("$self * gelu_gate($self)"),
    "gelu_backward": _gelu("$grad_output * gelu_slope($self, gelu_gate($self))"),
    "softplus": "$self * $beta > $threshold ? $self : log1p_of(exponential($self * $beta)) / $beta",
    "softplus_backward": "$self * $beta > $threshold ? $grad_output : $grad_output * sigmoid($self * $beta)",
    "huber_loss": _unreduced(f"{_ERROR} < $delta ? {_ERROR} * {_ERROR} / 2 : $delta * ({_ERROR} - $delta / 2)"),
    "huber_loss_backward": _unreduced("$grad_output * smaller(larger($self - $target, -$delta), $delta)"),
}


def elementwise(name: str, given: Arguments, out: Tensor) -> list[Loop] | None:
    """`given` holds all of the operation's arguments, by name."""
    dtype, chosen = _computed_in(name, given, out), EXPRESSIONS[name]
    expression = chosen(given, dtype) if callable(chosen) else chosen
    if expression is None or dtype not in C_TYPES:
        return None
    used = Template(expression).get_identifiers()
    if not callable(chosen) and given.keys() - _ABOUT_THE_RESULT - set(used):
        return None  # an overload with more to it than the expression knows
    operands = {key: given.get(key) for key in used}
    if not all(isinstance(x, Tensor) or _fits(x, dtype) for x in operands.values()):
        return None
    terms = {key: f"${key}" if key in _FLAGS else f"(({C_TYPES[dtype]})${key})" for key in used}
    for key in used:
        if key in ("alpha", "value") and not isinstance(operands[key], Tensor) and operands[key] == 1:
            terms[key] = f"(({C_TYPES[dtype]})1)"
            del operands[key]
    return [Loop(f"$out = {Template(expression).substitute(terms)};", {"out": out, **operands})]  # type: ignore[dict-item]


def _computed_in(name: str, given: Arguments, out: Tensor) -> torch.dtype:
    if name in ("copy", "_to_copy"):
        source = given["src" if name == "copy" else "self"]
        goes_through_int64 = source.is_floating_point() and out.dtype in (torch.uint8, torch.int8, torch.int16)
        return torch.int64 if goes_through_int64 else out.dtype
    if name in ("isnan", "logical_not"):
        return given["self"].dtype
    if name.startswith("logical"):
        return torch.bool
    if "other" in given and name != "where":
        promoted = torch.result_type(given["self"], given["other"])
        return out.dtype if name == "div" and not promoted.is_floating_point else promoted
    return out.dtype


def _fits(number: object, dtype: torch.dtype) -> bool:
    if isinstance(number, float):
        return dtype.is_floating_point
    limits = torch.iinfo(torch.int64 if dtype.is_floating_point or dtype == torch.bool else dtype)
    return isinstance(number, int) and limits.min <= number <= limits.max
