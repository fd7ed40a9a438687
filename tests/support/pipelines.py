"""A small scanned model, hardware on which it is worth a pipeline, and a way to pick a schedule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

import shardplan as sp
from shardplan.tune.moves import pipelines

SLOW_LINKS = sp.Hardware(1e11, "16GiB", 1e12, 1e11, 1e-6, domain=2, scale_out_bandwidth=2e8)
"""Hosts of two devices."""


def dense(x: jax.Array, w: jax.Array) -> jax.Array:
    return x + jnp.tanh(x @ w)


def training(layer: Callable[..., jax.Array] = dense, *, scanned: bool = True) -> Any:
    def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
        if scanned:
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, weights)
        for w in () if scanned else weights:
            x = layer(x, w)
        return jnp.mean(x**2)

    def step(weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, grad = jax.value_and_grad(loss)(weights, x)
        return weights - 0.01 * grad, value

    return step


@contextlib.contextmanager
def only_schedule(microbatches: int, repeats: int) -> Iterator[None]:
    every = pipelines.ranked_layouts

    def layouts(*args: Any) -> list[Any]:
        found = every(*args)
        wanted = microbatches, repeats
        return [x for x in found if (x.pipeline.microbatches, x.pipeline.repeats) == wanted]

    with mock.patch.object(pipelines, "ranked_layouts", layouts):
        yield
