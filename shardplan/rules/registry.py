"""The tables from a primitive's name to the function that makes its rule, and to its traits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from shardplan.rules.custom import user_rule
from shardplan.rules.rule import Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import PLAIN, Traits

Maker = Callable[[OpSignature], Rule]
RULES: dict[str, Maker] = {}
TRAITS: dict[str, Traits] = defaultdict(lambda: PLAIN)
_TAKES_EMPTY_ARRAYS: set[Maker] = set()


def names(listed: str | Iterable[str]) -> frozenset[str]:
    """Names of primitives, given as a collection or with spaces between them."""
    return frozenset(listed.split() if isinstance(listed, str) else listed)


def describe(primitives: str | Iterable[str], traits: Traits) -> None:
    """Register the traits of primitives, with or without a rule."""
    TRAITS.update(dict.fromkeys(names(primitives), traits))


def rule(
    primitives: str | Iterable[str], traits: Traits = PLAIN, *, takes_empty_arrays: bool = False
) -> Callable[[Maker], Maker]:
    """Register the decorated function as the rule of these primitives, with their traits."""

    def register(maker: Maker) -> Maker:
        RULES.update(dict.fromkeys(names(primitives), maker))
        describe(primitives, traits)
        if takes_empty_arrays:
            _TAKES_EMPTY_ARRAYS.add(maker)
        return maker

    return register


def rule_for(signature: OpSignature) -> Rule:
    """The rule of an operation. One that has none is opaque: it runs whole on every device."""
    if signature.eqn is not None and (custom := user_rule(signature)):
        return custom
    maker = RULES.get(signature.name)
    if maker is None:
        return RuleBuilder(signature).build(origin="unknown")
    has_empty = any(0 in tensor.shape for tensor in signature.tensors)
    if has_empty and signature.eqn is not None and maker not in _TAKES_EMPTY_ARRAYS:
        return RuleBuilder(signature).build()
    return maker(signature)


class Rules(dict[OpSignature, Rule]):
    """Makes the rule of a signature when first asked. Equal rules are one object."""

    def __init__(self, *, block_reversed: bool) -> None:
        self._block_reversed = block_reversed
        self._interned: dict[object, Rule] = {}

    def __missing__(self, signature: OpSignature) -> Rule:
        rule = rule_for(signature)
        rule = rule.blocking_reversed() if self._block_reversed else rule
        key = rule.operands, rule.results, rule.factors, rule.op_class, rule.additive, rule.origin
        self[signature] = rule = self._interned.setdefault((key, rule.flops), rule)
        return rule
