"""Rules that users give for their own primitives, FFI calls and Pallas kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.jaxprs.source import line_of
from shardplan.rules.formulas import Formula, formula
from shardplan.rules.rule import Factor, Kind, Mapping, OpClass, Rule
from shardplan.rules.signature import OpSignature

_EXAMPLE = "(i, k), (k, j) -> (i, j) reduction={k}"
_BATCH = "..."
_NAME = r"[A-Za-z_]\w*"
_MARKS = {kind.value for kind in Kind} | {"blocked_propagation"}
_Written = tuple[tuple[tuple[str, ...], ...], ...]


@dataclass(frozen=True)
class _Notation:
    text: str
    operands: _Written
    results: _Written
    sizes: dict[str, int]
    marks: dict[str, frozenset[str]]
    flops: Formula | None = None


_USER_RULES: dict[str, _Notation] = {}


def register_rule(name: Any, rule: str, *, flops: str | Callable[..., float] | None = None) -> None:
    """Say how a kernel may be sharded, so that it runs on its shards instead of being gathered.

    ``name`` is a primitive or its name, an FFI target, or the ``name=`` of a ``pallas_call``
    (by default its kernel function's). ``rule`` names the factors of each dimension::

        register_rule("my_matmul", "(i, k), (k, j) -> (i, j) reduction={k}")
        register_rule("my_softmax", "(..., s) -> (..., s) need_replication={s}")

    A factor that is in an operand and in every result may be cut freely unless it is listed in
    ``need_replication``. Along a ``reduction`` factor the shards' results are added. The rule
    holds for plans made after this call.

    ``flops`` is the kernel's work, from the sizes that its factors have on one device. It is text
    like ``"2*i*j*k"``, or a function that takes the sizes by name or as one mapping. It counts
    one element of the batch that ``...`` stands for.
    """
    name = getattr(name, "name", name)
    if not isinstance(name, str) or not isinstance(rule, str):
        raise ShardplanError(
            f'register_rule takes a name and a rule as text, as in ("my_matmul", "{_EXAMPLE}").'
        )
    notation = _parse(name, rule)
    if flops is not None:
        factors = {
            f for tensor in notation.operands + notation.results for dim in tensor for f in dim
        }
        notation = replace(notation, flops=formula(name, flops, factors - {_BATCH}))
    _USER_RULES[name] = notation


def has_user_rule(name: str) -> bool:
    return name in _USER_RULES


def takes_user_rule(signature: OpSignature) -> bool:
    """Whether a rule from :func:`register_rule` is the way to make this operation run on shards.

    These two run only as XLA partitions them, and a rule does not change what it can partition.
    """
    return signature.name not in ("call_exported", "custom_partitioning")


def written_rule(signature: OpSignature, text: str) -> Rule:
    """Parse a built-in rule that is written in the notation of :func:`register_rule`."""
    return replace(_fit(_parse(signature.name, text), signature), origin="built-in")


def kernel_name(signature: OpSignature) -> str:
    """The name that :func:`register_rule` knows an operation by."""
    if signature.name == "pallas_call":
        return compat.kernel_name(signature.params)
    is_call = signature.name in ("ffi_call", "stablehlo")
    return str(signature.params["target_name"]) if is_call else signature.name


def user_rule(signature: OpSignature) -> Rule | None:
    notation = _USER_RULES.get(kernel_name(signature)) or _USER_RULES.get(signature.name)
    return None if notation is None else _fit(notation, signature)


def _parse(name: str, text: str) -> _Notation:
    def error(cause: str) -> ShardplanError:
        return ShardplanError(
            f"The rule {text[:200]!r} for {name!r} {cause}. Write it like {_EXAMPLE}."
        )

    def items(listed: str) -> list[str]:
        return [item.strip() for item in listed.split(",") if item.strip()]

    def side(written: str) -> _Written:
        if written.strip() == "none":
            return ()
        if "(" not in written:  # einsum's spelling: one letter for each factor
            tensors = [re.findall(r"\.\.\.|\S", tensor) for tensor in written.split(",")]
        elif re.sub(r"\([^()]*\)|[\s,]", "", written):
            raise error("has text outside the parentheses")
        else:
            tensors = [items(tensor) for tensor in re.findall(r"\(([^()]*)\)", written)]
        dims = tuple(tuple(tuple(f.strip() for f in dim.split("*")) for dim in t) for t in tensors)
        for tensor in dims:
            factors = [factor for dim in tensor for factor in dim]
            if not all(re.fullmatch(_NAME, f) for dim in tensor if dim != (_BATCH,) for f in dim):
                raise error("has a factor that is not a name")
            if len(set(factors)) < len(factors):
                raise error("repeats a factor within one array")
        return dims

    sizes: dict[str, int] = {}
    marks: dict[str, frozenset[str]] = {}
    groups = r"(?:\b(\w+)\s*=\s*)?\{([^{}]*)\}"
    for key, listed in re.findall(groups, text):
        if key and key not in _MARKS:
            raise error(
                f"has the unknown group {key!r}; the groups are {', '.join(sorted(_MARKS))}"
            )
        if key:
            marks[key] = frozenset(items(listed))
        elif all(re.fullmatch(rf"{_NAME}\s*=\s*[1-9]\d{{0,17}}", item) for item in items(listed)):
            sizes |= {f.strip(): int(n) for f, n in (item.split("=") for item in items(listed))}
        else:
            raise error("has sizes that are not of the form {i=8, j=4}")
    sides = re.sub(groups, "", text).split("->")
    if len(sides) != 2:
        raise error("needs exactly one '->'")
    operands, results = map(side, sides)
    known, returned = (
        {f for t in ts for dim in t for f in dim} for ts in (operands + results, results)
    )
    if strays := sorted(set(sizes).union(*marks.values()) - known):
        raise error(f"mentions the factor {strays[0]!r}, which no array has")
    if kept := sorted(marks.get(Kind.REDUCTION.value, frozenset()) & returned):
        raise error(f"reduces over {kept[0]!r}, which a result still has")
    return _Notation(text, operands, results, sizes, marks)


def _fit(notation: _Notation, signature: OpSignature) -> Rule:
    """The rule for the shapes of one call."""

    def error(cause: str) -> ShardplanError:
        ins, outs = ([t.shape for t in side] for side in (signature.operands, signature.results))
        shapes = f"{ins} -> {outs}"
        return ShardplanError(
            f"{line_of(signature.eqn) or 'A call'}: the rule {notation.text!r} does not fit "
            f"{kernel_name(signature)!r} with shapes {shapes}: {cause}. Register a rule that "
            "matches these shapes."
        )

    if (len(notation.operands), len(notation.results)) != (
        len(signature.operands),
        len(signature.results),
    ):
        raise error("the number of operands or results differs")
    tensors = []
    for written, tensor in zip(notation.operands + notation.results, signature.tensors):
        if (_BATCH,) in written:
            at, extra = written.index((_BATCH,)), len(tensor.shape) - len(written) + 1
            batch = tuple((f"{_BATCH}{extra - i}",) for i in range(extra))
            written = written[:at] + batch + written[at + 1 :]
        if len(written) != len(tensor.shape):
            raise error(f"an array has {len(tensor.shape)} dimensions, not {len(written)}")
        tensors.append(written)
    dims = [
        pair for written, t in zip(tensors, signature.tensors) for pair in zip(written, t.shape)
    ]
    sizes = notation.sizes | {dim[0]: size for dim, size in dims if len(dim) == 1}
    for dim, size in sorted(dims, key=lambda pair: sum(f not in sizes for f in pair[0])):
        missing = [f for f in dim if f not in sizes]
        if len(missing) > 1:
            raise error(f"the size of {missing[0]!r} is unknown; give it as {{{missing[0]}=N}}")
        sizes |= {f: size // max(1, math.prod(sizes.get(g, 1) for g in dim)) for f in missing}
        if math.prod(sizes[f] for f in dim) != size:
            raise error(f"{'*'.join(dim)} is {size} in one array and differs in another")

    order = list(dict.fromkeys(f for dim, _ in dims for f in dim))
    members = [{f for dim in written for f in dim} for written in tensors]
    inputs = len(signature.operands)

    def factor(name: str) -> Factor:
        marked = {mark for mark, names in notation.marks.items() if name in names}
        passes = any(name in m for m in members[:inputs]) and all(
            name in m for m in members[inputs:]
        )
        if Kind.REDUCTION.value in marked:
            kind = Kind.REDUCTION
        elif passes and not marked & {Kind.REPLICATION.value, Kind.PERMUTATION.value}:
            kind = Kind.PASS
        else:
            kind = Kind.REPLICATION
        return Factor(sizes[name], kind, blocked="blocked_propagation" in marked)

    mappings: tuple[Mapping, ...] = tuple(
        tuple(tuple(map(order.index, dim)) for dim in written) for written in tensors
    )
    factors = tuple(map(factor, order))
    flops = None if notation.flops is None else _by_position(notation.flops, order)
    return Rule(mappings[:inputs], mappings[inputs:], factors, OpClass.OTHER, True, "user", flops)


def _by_position(flops: Formula, order: Sequence[str]) -> Callable[[Sequence[int]], float]:
    def count(sizes: Sequence[int]) -> float:
        named = {name: size for name, size in zip(order, sizes) if not name.startswith(_BATCH)}
        return flops(named) * math.prod(n for name, n in zip(order, sizes) if name not in named)

    return count
