"""Convolutions and pooling along sharded spatial dimensions: exchange halos, then run locally."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan import compat
from shardplan.algorithms.exchange import Chain, Exchange, over, pad_along
from shardplan.algorithms.strategy import Shard, Strategy, algorithm
from shardplan.rules.reductions import extreme
from shardplan.rules.rule import Kind
from shardplan.sharding.axes import Axes, ceil_div, count

_PURPOSE = "halo exchange"


def _halo(
    axes: Axes, size: int, before: int, step: int, span: int, dilation: int
) -> tuple[Exchange, tuple[int, int]] | None:
    """The exchange, and the local padding, that give shard ``j`` its part of an image.

    That part is ``span`` long and starts at ``j * step`` in the dilated and padded image.
    """
    first = ceil_div(-before, dilation)
    low = first * dilation + before
    width = (span - low - 1) // dilation + 1
    if step % dilation or width < 1:
        return None
    exchange = over(axes, size, first, step // dilation, width)
    padding = low, span - low - (width - 1) * dilation - 1
    return (exchange, padding) if exchange.is_practical else None


@algorithm("conv_general_dilated")
def convolution(strategy: Strategy) -> Strategy | None:
    params, image = strategy.signature.params, strategy.signature.operands[0]
    image_dims, kernel_dims, result_dims = params["dimension_numbers"]
    exchanges, padding = {}, list(params["padding"])
    for index, (dim, k_dim, r_dim) in enumerate(
        zip(image_dims[2:], kernel_dims[2:], result_dims[2:])
    ):
        by_position, by_place = strategy.results[0][r_dim], strategy.operands[1][k_dim]
        if not (by_position or by_place):
            continue
        stride, spacing = params["window_strides"][index], params["rhs_dilation"][index]
        positions, places = strategy.local(2)[r_dim], strategy.local(1)[k_dim]
        span = (positions - 1) * stride + (places - 1) * spacing + 1
        step = positions * stride if by_position else places * spacing
        axes = strategy.operands[0][dim]
        halo = _halo(
            axes, image.shape[dim], padding[index][0], step, span, params["lhs_dilation"][index]
        )
        if halo is None or (by_position and by_place):
            return None
        exchanges[dim], padding[index] = halo

    changed: dict[str, Any] = {"padding": tuple(padding)}
    for key, dim in (("batch_group_count", image_dims[0]), ("feature_group_count", image_dims[1])):
        if params[key] > 1:
            groups = strategy.rule.operands[0][dim][0]
            changed[key] = params[key] // count(strategy.assignment[groups])
            if params[key] % count(strategy.assignment[groups]):
                return None
    if not exchanges and len(changed) == 1:
        return strategy
    chain = Chain(strategy.operands[0], exchanges)
    transfers = chain.transfers(strategy.local(0), image.dtype)

    def run(shard: Shard, x: Any, kernel: Any) -> list[Any]:
        return [_convolve_unpadded(strategy, shard, chain.run(shard, x, 0), kernel, changed)]

    # The image is joined to each halo in turn.
    strategy = replace(strategy, extra_passes=len(exchanges) if transfers else 0)
    return strategy.manually(run, transfers, _PURPOSE)


def _convolve_unpadded(
    strategy: Strategy, shard: Shard, x: Any, kernel: Any, changed: dict[str, Any]
) -> Any:
    """Convolve one shard, without the kernel's taps and the result's positions that are padding.

    They lie over real elements of the image, and zero times an infinity is a NaN: in the result
    for a tap, in the cotangents for a position. So the last shards run a shorter convolution.
    """
    signature = strategy.signature
    _, kernel_dims, result_dims = signature.params["dimension_numbers"]
    strides, spacings = signature.params["window_strides"], signature.params["rhs_dilation"]
    # For each sharded dimension, the cases in which a shard may be short, and this shard's case.
    cases: list[list[tuple[int, int, int]]] = []
    branch: Any = 0
    for index, (k_dim, r_dim) in enumerate(zip(kernel_dims[2:], result_dims[2:])):
        by_place = strategy.operands[1][k_dim]
        axes = by_place or strategy.results[0][r_dim]
        tensor, dim = (1, k_dim) if by_place else (2, r_dim)
        size, held = signature.tensors[tensor].shape[dim], strategy.local(tensor)[dim]
        missing = np.clip(held * np.arange(1, count(axes) + 1) - size, 0, held)
        if missing.any():
            amounts, which = np.unique(missing, return_inverse=True)
            cases.append([(index, n, 0) if by_place else (index, 0, n) for n in amounts.tolist()])
            branch = branch * len(amounts) + jnp.asarray(which, np.int32)[shard.index(axes)]
    if not cases:
        return strategy.bind(x, kernel, **changed)[0]

    def convolve(case: tuple[tuple[int, int, int], ...], x: Any, kernel: Any) -> Any:
        shape, padding = strategy.local(2), list(changed["padding"])
        for index, taps, positions in case:
            k_dim, r_dim = kernel_dims[2 + index], result_dims[2 + index]
            if taps == kernel.shape[k_dim] or positions == shape[r_dim]:
                return lax.full_like(x, 0, signature.results[0].dtype, shape)
            kernel = pad_along(kernel, k_dim, 0, -taps)
            before, after = padding[index]
            padding[index] = before, after - taps * spacings[index] - positions * strides[index]
        (result,) = strategy.bind(x, kernel, **changed | {"padding": tuple(padding)})
        for index, _, positions in case:
            result = pad_along(result, result_dims[2 + index], 0, positions)
        return result

    branches = [functools.partial(convolve, case) for case in itertools.product(*cases)]
    # A cast inside a branch would transpose to a collective that only some devices reach.
    branch, x, kernel = compat.varying_alike([branch, x, kernel])
    return lax.switch(branch, branches, x, kernel)


def _never_selected(strategy: Strategy) -> Any:
    return extreme(
        strategy.signature.operands[1].dtype,
        lowest=strategy.signature.params["select_prim"].name == "ge",
    )


def _windowed(strategy: Strategy) -> dict[int, Axes]:
    dims = zip(strategy.rule.results[0], strategy.results[0])
    factors = strategy.rule.factors
    return {
        d: axes for d, ((f,), axes) in enumerate(dims) if axes and factors[f].kind is not Kind.PASS
    }


@algorithm(
    "reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add",
    only_if_mixing=True,
)
def pool(strategy: Strategy) -> Strategy | None:
    signature, params = strategy.signature, strategy.signature.params
    exchanges, padding = {}, list(params["padding"])
    for dim, axes in _windowed(strategy).items():
        positions, stride = strategy.local(-1)[dim], params["window_strides"][dim]
        window = (params["window_dimensions"][dim] - 1) * params["window_dilation"][dim] + 1
        size, span = signature.operands[0].shape[dim], (positions - 1) * stride + window
        halo = _halo(
            axes, size, padding[dim][0], positions * stride, span, params["base_dilation"][dim]
        )
        if halo is None:
            return None
        exchanges[dim], padding[dim] = halo
    chain = Chain(strategy.operands[0], exchanges)
    arrays = [tensor for tensor in signature.operands if tensor.shape]

    def run(shard: Shard, *operands: Any) -> list[Any]:
        initial = operands[len(arrays) :]
        if signature.name == "select_and_gather_add":
            fills: Any = (0, _never_selected(strategy))
        elif signature.name in ("reduce_window_max", "reduce_window_min"):
            fills = [extreme(arrays[0].dtype, lowest=signature.name.endswith("max"))]
        else:
            fills = initial or [0]
        extended = [chain.run(shard, x, fill) for x, fill in zip(operands, fills)]
        return strategy.bind(*extended, *initial, padding=tuple(padding))

    transfers = [t for tensor in arrays for t in chain.transfers(strategy.local(0), tensor.dtype)]
    return strategy.manually(run, transfers, _PURPOSE)


@algorithm("select_and_scatter_add", only_if_mixing=True)
def unpool(strategy: Strategy) -> Strategy | None:
    """Each shard recomputes every window that touches it, and keeps its own part."""
    params, (source, image, _) = strategy.signature.params, strategy.signature.tensors
    of_source, of_image, crops, padding = {}, {}, {}, list(params["padding"])
    for dim, axes in _windowed(strategy).items():
        held, before = strategy.local(1)[dim], padding[dim][0]
        window, stride = params["window_dimensions"][dim], params["window_strides"][dim]
        first = ceil_div(before - window + 1, stride)
        windows = (held - 1 + before) // stride - first + 1
        if held % stride or windows < 1:
            return None
        start, span = first * stride - before, (windows - 1) * stride + window
        of_source[dim] = over(axes, source.shape[dim], first, held // stride, windows)
        of_image[dim] = over(axes, image.shape[dim], start, held, span)
        crops[dim], padding[dim] = (start, held - start - span), (0, 0)
    sources, images = Chain(strategy.operands[0], of_source), Chain(strategy.operands[1], of_image)
    if not (sources.is_practical and images.is_practical):
        return None

    def run(shard: Shard, gradient: Any, x: Any) -> list[Any]:
        operands = sources.run(shard, gradient, 0), images.run(shard, x, _never_selected(strategy))
        (result,) = strategy.bind(*operands, padding=tuple(padding))
        for dim, (before, after) in crops.items():
            result = pad_along(result, dim, before, after)
        return [result]

    transfers = sources.transfers(strategy.local(0), source.dtype)
    return strategy.manually(
        run, transfers + images.transfers(strategy.local(1), image.dtype), _PURPOSE
    )
