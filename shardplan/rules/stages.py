"""Split an operation into the stages that it lowers to, where those propagate differently.

Shardy propagates over StableHLO, in which one jaxpr equation can be several operations. Adding a
of shape [8, 4] to b of shape [1, 4] has two stages, joined by a temporary:

    t = broadcast(b)      flows backward from round 2, and both ways in round 4
    c = a + t             flows both ways from round 0

Giving each stage its own node and round makes conflicts between pins end as they do in Shardy.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jax import lax

from shardplan.rules.rule import Factor, Kind, Mapping, OpClass, Rule
from shardplan.rules.signature import EDGE, LINK, OpSignature


class Position(enum.IntEnum):
    """Where a stage goes in the order of propagation's nodes."""

    AT_OPERATION = enum.auto()
    ENTERS_CALL = enum.auto()
    """At the operation too, but a later change to its operand does not revisit it in that round."""
    AFTER_BODY = enum.auto()
    """After the loop's body: the edge of an array that is scanned over."""
    END_OF_LOOP = enum.auto()
    """After those: every other edge of the loop."""


class Stage(NamedTuple):
    rule: Rule
    tensors: tuple[int, ...]
    """Indices into the operation's operands, results and temporaries, in that order."""
    position: Position = Position.AT_OPERATION


class Stages:
    """The stages of one operation, over its own tensors and some temporaries."""

    def __init__(self, signature: OpSignature, rule: Rule) -> None:
        self.signature, self.rule = signature, rule
        self.mappings = list(rule.tensors)
        self.steps: list[Stage] = []
        if rule.factors:
            _lowering(signature, rule)(self)
        self.temporary_ranks = [len(mapping) for mapping in self.mappings[len(rule.tensors) :]]
        self.is_single = len(self.steps) == 1 and self.steps[0].rule is rule

    def temporary(self, mapping: Mapping) -> int:
        self.mappings.append(mapping)
        return len(self.mappings) - 1

    def add(
        self,
        op_class: OpClass,
        operands: list[int],
        results: list[int],
        factors: tuple[Factor, ...] = (),
        position: Position = Position.AT_OPERATION,
    ) -> None:
        ins, outs = (tuple(self.mappings[t] for t in side) for side in (operands, results))
        rule = Rule(ins, outs, factors or self.rule.factors, op_class)
        self.steps.append(Stage(rule, (*operands, *results), position))

    def add_unary(self, op_class: OpClass, operand: int, mapping: Mapping) -> int:
        """Add a stage from ``operand`` to a new temporary, and return that."""
        result = self.temporary(mapping)
        self.add(op_class, [operand], [result])
        return result


def _lowering(signature: OpSignature, rule: Rule) -> Callable[[Stages], None]:
    if rule.origin != "built-in" or any(factor.size == 0 for factor in rule.factors):
        return _single_stage
    default = _elementwise if rule.op_class is OpClass.ELEMENTWISE else _single_stage
    return _LOWERINGS.get(signature.name, default)


def _single_stage(stages: Stages) -> None:
    stages.steps.append(Stage(stages.rule, tuple(range(len(stages.rule.tensors)))))


def _elementwise(stages: Stages) -> None:
    rule, full = stages.rule, stages.rule.results[0]
    operands = [
        stages.add_unary(OpClass.BROADCAST, k, full) if mapping and mapping != full else k
        for k, mapping in enumerate(rule.operands)
    ]
    if stages.signature.name == "integer_pow" and abs(stages.signature.params["y"]) > 1:
        operands = operands + operands  # it lowers to x * x, which uses x twice
    if operands == list(range(len(rule.operands))):
        return _single_stage(stages)
    stages.add(OpClass.ELEMENTWISE, operands, list(range(len(rule.operands), len(rule.tensors))))


def _gather(stages: Stages) -> None:
    """Add a gather's stages. Fill mode has a bounds check before it and a ``select`` after."""
    if stages.signature.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _single_stage(stages)
    _, indices, result = stages.rule.tensors
    checked = stages.temporary(indices)
    stages.add(OpClass.ELEMENTWISE, [1], [checked])
    mask, rows = stages.temporary(indices[:-1]), stages.temporary(result)
    passing = tuple(replace(factor, kind=Kind.PASS) for factor in stages.rule.factors)
    stages.add(OpClass.OTHER, [checked], [mask], passing)
    stages.add(OpClass.OTHER, [0, 1], [rows])
    if indices[:-1] != result:
        mask = stages.add_unary(OpClass.BROADCAST, mask, result)
    stages.add(OpClass.ELEMENTWISE, [mask, rows], [2])


def _split(stages: Stages) -> None:
    for result in range(1, len(stages.rule.tensors)):
        stages.add(OpClass.OTHER, [0], [result])


def _stack(stages: Stages) -> None:
    *parts, result = stages.rule.tensors
    expanded = [stages.add_unary(OpClass.BROADCAST, k, result) for k in range(len(parts))]
    stages.add(OpClass.OTHER, expanded, [len(parts)])


def _scatter_to_windows(stages: Stages) -> None:
    """Add the stage of a max-pool's gradient, whose cotangent has its own pooled factors."""
    rule = stages.rule
    source = 1 if stages.signature.name == "select_and_scatter" else 0
    pooled = [f for f, factor in enumerate(rule.factors) if factor.kind is not Kind.PASS]
    stages.mappings[source] = tuple(
        (len(rule.factors) + pooled.index(f),) if f in pooled else (f,)
        for (f,) in rule.operands[source]
    )
    inputs, factors = len(rule.operands), rule.factors + tuple(rule.factors[f] for f in pooled)
    stages.add(OpClass.OTHER, list(range(inputs)), [inputs], factors)


def _edge(stages: Stages) -> None:
    if not stages.signature.params["enters"]:
        return _single_stage(stages)
    stages.add(OpClass.EDGE, [0], [1], position=Position.ENTERS_CALL)


def _link(stages: Stages) -> None:
    """Add a link's stages. A lowered loop carries all that its body reads or writes."""
    rule, role = stages.rule, stages.signature.params["role"]
    if role in ("invariant", "carry"):
        inputs = len(rule.operands)
        stages.add(OpClass.EDGE, list(range(inputs)), [inputs], position=Position.END_OF_LOOP)
    elif role == "slice":
        stacked = stages.temporary(rule.operands[0])
        stages.add(OpClass.SLICING, [stacked], [1], position=Position.ENTERS_CALL)
        stages.add(OpClass.EDGE, [0], [stacked], position=Position.AFTER_BODY)
    elif role == "stack":
        written = stages.add_unary(OpClass.BROADCAST, 0, rule.results[0])
        stages.add(OpClass.SLICING, [1], [written], position=Position.ENTERS_CALL)
        stages.add(OpClass.EDGE, [written], [1], position=Position.END_OF_LOOP)
    else:
        _single_stage(stages)


_LOWERINGS: dict[str, Callable[[Stages], None]] = {
    "gather": _gather,
    "select_and_scatter": _scatter_to_windows,
    "select_and_scatter_add": _scatter_to_windows,
    "split": _split,
    "stack": _stack,
    EDGE: _edge,
    LINK: _link,
}
