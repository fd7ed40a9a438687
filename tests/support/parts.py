"""Check a jaxpr in parts against the jaxpr that it was made from, on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import check_jaxpr

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.jaxprs.walk import all_eqns
from shardplan.rewrite.parts import Candidate, Split, batch_candidates, in_parts


class Traced:
    """``fn`` on ``args``, of which the first ``state`` are no batch."""

    def __init__(self, fn: Callable[..., Any], *args: Any, state: int = 1) -> None:
        self.jaxpr = compat.without_dead_code(jax.make_jaxpr(fn)(*args))
        self.leaves = jax.tree.leaves(args)
        self.state = range(len(jax.tree.leaves(args[:state])))
        self._expected: list[Any] | None = None

    @property
    def batch(self) -> Candidate:
        return batch_candidates(self.jaxpr, self.state)[0]

    def run(self, jaxpr: compat.Jaxpr) -> list[Any]:
        results = jax.jit(lambda *leaves: compat.evaluate(jaxpr, *leaves))(*self.leaves)
        is_key = (jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in results)
        return [jax.random.key_data(x) if key else x for x, key in zip(results, is_key)]

    def check(self, jaxpr: compat.Jaxpr, tolerance: float = 2e-5) -> compat.Jaxpr:
        """Assert that ``jaxpr`` is well typed and the same function. Integers must be equal."""
        check_jaxpr(jaxpr.jaxpr)
        assert (jaxpr.in_avals, jaxpr.out_avals) == (self.jaxpr.in_avals, self.jaxpr.out_avals)
        assert set(jaxpr.effects) == set(self.jaxpr.effects)
        self._expected = self._expected or self.run(self.jaxpr)
        for actual, expected in zip(self.run(jaxpr), self._expected, strict=True):
            assert actual.dtype == expected.dtype
            if jnp.issubdtype(expected.dtype, jnp.inexact):
                actual, expected = (np.asarray(x, np.complex128) for x in (actual, expected))
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
                np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale)
            else:
                np.testing.assert_array_equal(actual, expected)
        return jaxpr

    def check_batch(self, parts: int = 4, tolerance: float = 2e-5) -> compat.Jaxpr:
        return self.check(in_parts(self.jaxpr, self.batch.split(parts)), tolerance)


def loops(jaxpr: compat.Jaxpr, length: int) -> list[compat.Eqn]:
    """The scans of this length, at any depth."""
    scans = (eqn for eqn in all_eqns(jaxpr) if eqn.primitive.name == "scan")
    return [eqn for eqn in scans if eqn.params["length"] == length]


def shapes(jaxpr: compat.Jaxpr) -> set[tuple[int, ...]]:
    """Of all the floats that any equation makes."""
    avals = (var.aval for eqn in all_eqns(jaxpr) for var in eqn.outvars)
    return {aval.shape for aval in avals if jnp.issubdtype(aval.dtype, jnp.floating)}


def every_split(jaxpr: compat.Jaxpr, parts: Sequence[int]) -> Iterator[compat.Jaxpr]:
    """``jaxpr`` cut along each dimension of each input that allows it, worthwhile or not."""
    for index, aval in enumerate(jaxpr.in_avals):
        for dim in range(aval.ndim):
            for count in parts:
                try:
                    yield in_parts(jaxpr, Split("microbatch", count, 0, ((index, dim),)))
                    break
                except ShardplanError:
                    continue
