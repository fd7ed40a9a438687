"""Each rule tells the truth: the primitive run on pieces gives what it gives on whole arrays."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardplan import compat
from shardplan.graph.build import build_graph
from shardplan.jaxprs import calls
from shardplan.rules import rule_for
from shardplan.rules.random import generator, rejection_sample
from shardplan.rules.registry import RULES, names
from shardplan.rules.rule import Kind
from shardplan.rules.structure import collective, identity, whole
from tests.rules.cases import CASES
from tests.rules.test_coverage import installed_primitives

NO_CASE = names("""
    device_put shard_alike sharding_constraint layout_constraint relayout xla_metadata_value stage
    with_memory_space_constraint to_edtype from_edtype empty empty2 scaled_matmul
    scaled_matmul_wrapper select_and_scatter cholesky_update dot_product_attention_fwd_wrapper
    dot_product_attention_bwd_wrapper dot_general_ext pallas_call custom_partitioning stablehlo
    pure_callback io_callback
""")
"""They return their operand or arbitrary bits, need an accelerator, cannot be reached or take no
batch. Collectives have no case either: ``tests/graph`` runs them under a ``shard_map``.
Kernels, callbacks and foreign code have test files of their own."""


def find_call(jaxpr, args, name):
    """The first equation called ``name``, and its operands, which are computed on the way."""
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*compat.consts_of(jaxpr), *args]))
    for eqn in jaxpr.eqns:
        operands = [a.val if isinstance(a, compat.Literal) else env[a] for a in eqn.invars]
        if eqn.primitive.name == name:
            return eqn, operands
        if eqn.primitive.name in ("jit", "custom_jvp_call") and (
            found := find_call(calls.bodies(eqn)[0], operands, name)
        ):
            return found
        env.update(zip(eqn.outvars, compat.bind(eqn.primitive, operands, eqn.params)))
    return None


def signature_of(eqn):
    avals = [atom.aval for atom in eqn.invars]
    alone = eqn.replace([compat.Var(aval) for aval in avals])
    jaxpr = compat.make_jaxpr(alone.invars, eqn.outvars, [alone], jax.make_jaxpr(lambda: ())())
    graph = build_graph(jaxpr, (), [None] * len(avals), [None] * len(eqn.outvars))
    return next(op.signature for op in graph.ops if op.signature.eqn is alone)


def half(x, rule, tensor, factor, which, *, in_place=False):
    """One half of ``x`` along a factor, or ``x`` with the other half zeroed. All of it if it
    lacks the factor."""
    for dim, factors in enumerate(rule.tensors[tensor]):
        if factor in factors:
            major = math.prod(rule.factors[f].size for f in factors[: factors.index(factor)])
            mask = np.arange(x.shape[dim]) * 2 * major // x.shape[dim] % 2 == which
            if in_place:
                return x * mask.reshape(-1, *[1] * (x.ndim - dim - 1))
            (kept,) = mask.nonzero()
            if major == 1:
                return jax.lax.slice_in_dim(x, kept[0], kept[-1] + 1, axis=dim)
            return x[(slice(None),) * dim + (kept,)]
    return x


def resized(signature, rule, factor):
    """The parameters that mention sizes, for halves along ``factor``."""

    def halved(tensor, sizes):
        return tuple(
            size // 2 if factor in factors and size > 1 else size
            for size, factors in zip(sizes, rule.tensors[tensor])
        )

    params = dict(signature.params)
    for key, tensor in {"new_sizes": -1, "limit_indices": 0, "slice_sizes": 0}.items():
        if key in params:
            params[key] = halved(tensor, params[key])
    if signature.name in ("iota", "broadcast_in_dim"):
        params["shape"] = halved(-1, params["shape"])
    if signature.name == "tile" and factor not in rule.members[0]:
        params["reps"] = halved(-1, params["reps"])
    if signature.name == "conv_general_dilated" and all(factor in m for m in rule.members):
        params |= {k: max(1, params[k] // 2) for k in params if k.endswith("group_count")}
    return params


def claims(signature, rule, operands):
    """Pairs of arrays that are equal if ``rule`` is sound."""

    def run(operands, params=signature.params):
        return compat.bind(signature.eqn.primitive, operands, params)

    results, inputs, pairs = run(operands), len(operands), []
    for index, factor in enumerate(rule.factors):
        if factor.size % 2 or factor.kind not in (Kind.PASS, Kind.REDUCTION):
            continue
        holders = [t for t in range(inputs) if index in rule.members[t]]
        floats = [t for t in holders if jnp.issubdtype(signature.operands[t].dtype, jnp.floating)]
        if not factor.positional:
            pieces = [
                run(
                    [half(x, rule, t, index, which) for t, x in enumerate(operands)],
                    resized(signature, rule, index),
                )
                for which in (0, 1)
            ]
        elif floats:  # a piece must stay where it lies, so the other is zeroed instead of cut
            last = floats[-1]

            def given(x, last=last):
                return run([*operands[:last], x, *operands[last + 1 :]])

            pieces = [
                given(half(operands[last], rule, last, index, w, in_place=True)) for w in (0, 1)
            ]
        else:
            continue
        for t, (result, first, second) in enumerate(zip(results, *pieces), inputs):
            if factor.kind is Kind.PASS:
                for which, piece in enumerate((first, second)):
                    piece = half(piece, rule, t, index, which) if factor.positional else piece
                    pairs.append((piece, half(result, rule, t, index, which)))
            elif rule.additive:  # what a scatter adds to must be counted once
                start = given(0 * operands[last])[0] if factor.positional else 0
                pairs.append((first + second - start, result))
            else:
                pairs.append(
                    (
                        run([jnp.stack([first, second])], signature.params | {"axes": (0,)})[0],
                        result,
                    )
                )
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, pairs)


def is_key(x):
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check(name, draws, rule_of=rule_for):
    def pairs(all_args):
        for (fn, _), args in zip(draws, all_args):
            eqn, operands = find_call(jax.make_jaxpr(fn)(*args), args, name)
            signature = signature_of(eqn)
            yield from claims(signature, rule_of(signature), list(map(jnp.asarray, operands)))

    quickly = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    compiled = jax.jit(lambda args: list(pairs(args)), compiler_options=quickly)
    found = compiled([args for _, args in draws])
    assert found, "no factor was tested"
    for actual, expected in found:
        assert actual.shape == expected.shape
        np.testing.assert_allclose(
            *(np.asarray(x, complex) for x in (actual, expected)), 1e-4, 1e-5
        )


def draws_of(name, seed=0):
    rng = np.random.default_rng([seed, *name.encode()])
    return [draw(rng) for draw in CASES[name]]


@pytest.mark.parametrize("name", sorted(CASES.keys() & installed_primitives()))
def test_pieces_give_the_whole(name):
    check(name, draws_of(name))


@pytest.mark.parametrize(
    ("name", "kind"), [("sort", Kind.PASS), ("rev", Kind.PASS), ("reduce_max", Kind.REDUCTION)]
)
def test_a_wrong_rule_is_caught(name, kind):
    def wrong(signature):
        rule = rule_for(signature)
        factors = [
            f if f.kind is Kind.PASS else dataclasses.replace(f, kind=kind) for f in rule.factors
        ]
        return dataclasses.replace(rule, factors=tuple(factors), additive=True)

    with pytest.raises(AssertionError, match="Not equal"):
        check(name, draws_of(name), wrong)


def test_every_rule_that_can_cut_has_a_case():
    uncut = {name for name, maker in RULES.items() if maker in (whole, generator, rejection_sample)}
    collectives = {name for name, maker in RULES.items() if maker in (identity, collective)}
    rest = set(RULES) - set(CASES) - uncut - collectives - NO_CASE
    assert sorted(rest & set(installed_primitives())) == []
