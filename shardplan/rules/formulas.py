"""The ``flops=`` of ``register_rule``: a kernel's work, from the sizes of its factors."""

from __future__ import annotations

import ast
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardplan.errors import ShardplanError

Formula = Callable[[Mapping[str, int]], float]

_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}
_LONGEST_TEXT = 500


def formula(name: str, given: Any, factors: Collection[str]) -> Formula:
    """Make a formula of text, a function or a number, and try it so that a mistake shows now."""

    def error(cause: str) -> ShardplanError:
        return ShardplanError(
            f"The flops of {name!r} {cause}. Give arithmetic on the rule's factors "
            f"({', '.join(sorted(factors))}), as text like '2*i*j*k' or as a function of them."
        )

    def checked(sizes: Mapping[str, int]) -> float:
        try:
            if callable(given):
                value = _call(given, sizes)
            else:
                value = _evaluate(ast.parse(str(given).strip(), mode="eval").body, sizes)
        except Exception as cause:
            raise error(f"cannot be worked out for {dict(sizes)}: {cause!r}") from cause
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise error(f"come to {value!r} for {dict(sizes)}")
        return float(value)

    if not callable(given) and (
        not isinstance(given, str | int | float) or len(str(given)) > _LONGEST_TEXT
    ):
        raise error(f"are not a function, a number or a text of up to {_LONGEST_TEXT} characters")
    checked(dict.fromkeys(sorted(factors), 128))
    return checked


def _call(fn: Callable[..., Any], sizes: Mapping[str, int]) -> Any:
    """Call ``fn`` with the sizes it names, or with a mapping if its one parameter is no factor."""
    parameters = inspect.signature(fn).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return fn(**sizes)
    if len(parameters) == 1 and not parameters.keys() & sizes.keys():
        return fn(dict(sizes))
    return fn(**{name: size for name, size in sizes.items() if name in parameters})


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> float:
    """Evaluate numbers, factors and arithmetic. The text is never run as Python."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=factor):
            return float(sizes[factor])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")
