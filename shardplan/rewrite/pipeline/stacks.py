"""The two forms in which a pipeline holds what a scan over ``L`` layers reads and stacks.

*By stage*, ``[S, R * K, ...]``, is for what has no rows, such as weights and their gradients. Layer
``(r * S + s) * K + k`` is at ``[s, r * K + k]``, where K is the number of layers in a tick.

*By tick*, ``[ticks, K, S, ...]``, is for one microbatch's rows of each layer, such as residuals.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.rewrite.parts.cuts import Cut, Partial, State
from shardplan.rewrite.parts.loops import finished, in_stack
from shardplan.rewrite.pipeline.timetable import Pipeline

_SCATTERS = {
    "add": lax.scatter_add,
    "max": lax.scatter_max,
    "or": lax.scatter_max,
    "min": lax.scatter_min,
    "and": lax.scatter_min,
}


def by_stage(x: jax.Array, pipeline: Pipeline) -> jax.Array:
    """Arrange a stack by stage, with a gather, whose sharding is searched, unlike a reshape's.

    So the stages' axis can be on another dimension until the layers are in their new order.
    """
    layers = pipeline.layers_of_stages(len(x))
    if pipeline.repeats == 1 and layers.size == len(x):
        return x.reshape(*layers.shape, *x.shape[1:])
    return _picked(x, layers % len(x))  # the filler is real layers, so that it computes no NaN


def from_stages(x: jax.Array, like: Any, state: State, pipeline: Pipeline) -> jax.Array:
    """Put a stack by stage back in order. Narrow sums are rounded first, so that less moves."""
    if not isinstance(state, Cut):
        x = finished(x, like, state)
    layers = pipeline.layers_of_stages(like.shape[0])
    if pipeline.repeats == 1 and layers.size == like.shape[0]:
        return x.reshape(like.shape)
    return _picked(x, *np.unravel_index(np.argsort(layers, None)[: like.shape[0]], layers.shape))


def _picked(x: jax.Array, *indices: np.ndarray) -> jax.Array:
    """Gather ``x[indices]``, with the indices as one constant."""
    leading, rank = tuple(range(len(indices))), indices[0].ndim
    kept = tuple(range(rank, rank + x.ndim - len(leading)))
    numbers = lax.GatherDimensionNumbers(kept, leading, leading)
    sizes = (1,) * len(leading) + x.shape[len(leading) :]
    index = np.stack(indices, -1).astype(np.int32)
    return lax.gather(x, index, numbers, sizes, mode="promise_in_bounds")


def by_tick(x: jax.Array, cut: Cut, pipeline: Pipeline) -> jax.Array:
    stages, count, repeats = pipeline.stages, pipeline.microbatches, pipeline.repeats
    parts = in_stack(by_stage(x, pipeline), Cut(cut.dim + 1, cut.stride), count)
    rest = (parts.shape[2] // repeats, *parts.shape[3:])
    turns = jnp.moveaxis(parts.reshape(count, stages, repeats, *rest), 0, 2)
    table = pipeline.timetable()
    index = (table.repeat * count + table.microbatch).T
    return jnp.moveaxis(each_takes(turns.reshape(stages, repeats * count, *rest), index), 0, 2)


def from_ticks(x: jax.Array, like: Any, cut: Cut, pipeline: Pipeline) -> jax.Array:
    turns = each_takes(jnp.moveaxis(x, 2, 0), pipeline.tick_of())
    stages, repeats, count, each, *rest = turns.shape
    parts = jnp.moveaxis(turns, 2, 0).reshape(count, stages, repeats * each, *rest)
    staged = like.update(shape=(stages, repeats * each, *like.shape[1:]))
    return from_stages(finished(parts, staged, Cut(cut.dim + 1, cut.stride)), like, cut, pipeline)


def each_takes(stack: jax.Array, index: Any) -> jax.Array:
    """Gather ``stack[s, index[s]]`` for each stage ``s``."""
    kept = tuple(range(index.ndim, index.ndim + stack.ndim - 2))
    numbers = lax.GatherDimensionNumbers(kept, (1,), (1,), (0,), (0,))
    sizes = (1, 1, *stack.shape[2:])
    return lax.gather(stack, index[..., None], numbers, sizes, mode="promise_in_bounds")


def each_puts(stack: jax.Array, index: jax.Array, x: jax.Array, state: State) -> jax.Array:
    """Write ``x[s]`` to ``stack[s, index[s]]``, or if it is a term, combine the two.

    A stage in the bubble gives an index past the end, and writes nothing. To multiply by zero
    instead would let a NaN through.
    """
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (1,), (1,), (0,), (0,))
    scatter: Any = _SCATTERS[state.combine] if isinstance(state, Partial) else lax.scatter
    return scatter(stack, index[:, None], x, numbers, unique_indices=True, mode="drop")
