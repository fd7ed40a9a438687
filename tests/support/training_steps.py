"""Seeded training steps that mix what a rewrite could break, and random rewrites of them.

A step is ``step(state, batch, key) -> (state, (loss, loss of each row))``.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

from shardplan.program import Program
from shardplan.rewrite import Rewrites
from shardplan.rewrite.parts import chunk_candidates
from shardplan.rewrite.recompute import Layer, Residuals
from shardplan.tune.variants import PLAIN, Variants

ROWS, TOKENS, WIDTH, VOCABULARY, LAYERS = 16, 8, 12, 40, 3
Array = jax.Array


def attention(x: Array, w: Array, key: Array) -> Array:
    scores = jnp.einsum("bsd,btd->bst", x @ w[0], x @ w[1])
    causal = jnp.tril(jnp.ones((TOKENS, TOKENS), bool))
    return jax.nn.softmax(jnp.where(causal, scores, -1e9)) @ x


def dropout(x: Array, w: Array, key: Array) -> Array:
    hidden = jax.nn.gelu(x @ w[0])
    return jnp.where(jax.random.bernoulli(key, 0.7, hidden.shape), hidden / 0.7, 0) @ w[1]


def maximum(x: Array, w: Array, key: Array) -> Array:
    return jnp.sin(x @ w[0]).max(axis=1, keepdims=True) * (x @ w[1])


def router(x: Array, w: Array, key: Array) -> Array:
    gates, chosen = lax.top_k(x @ w[0], 2)
    return (jax.nn.softmax(gates)[..., None] * w[1][chosen]).sum(-2)


@jax.custom_vjp
def _cube(x: Array) -> Array:
    def kernel(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = x_ref[...] ** 3

    row = pl.BlockSpec((1, TOKENS, WIDTH), lambda i: (i, 0, 0))
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        kernel, result, grid=(ROWS,), in_specs=[row], out_specs=row, interpret=True
    )(x)


# Not the true derivative, so that a rewrite which differentiated again would show.
_cube.defvjp(lambda x: (_cube(x), x), lambda x, g: (2 * g * x**2,))


def kernel(x: Array, w: Array, key: Array) -> Array:
    return _cube(jnp.tanh(x @ w[0])) @ w[1]


def recurrence(x: Array, w: Array, key: Array) -> Array:
    def cell(h: Array, token: Array) -> tuple[Array, Array]:
        return (h := jnp.tanh(h @ w[0] + token)), h

    return lax.scan(cell, x[:, 0], (x @ w[1]).swapaxes(0, 1))[1].swapaxes(0, 1)


def branch(x: Array, w: Array, key: Array) -> Array:
    return lax.cond(w[0, 0, 0] > 0, jnp.sin, jnp.tanh, x @ w[0]) @ w[1]


def constrained(x: Array, w: Array, key: Array) -> Array:
    return lax.with_sharding_constraint(jnp.tanh(x @ w[0]), P("data", None, "model")) @ w[1]


def manual(x: Array, w: Array, key: Array) -> Array:
    specs = P("data"), P(None, "model"), P("model")

    @jax.shard_map(in_specs=specs, out_specs=P("data"))
    def block(x: Array, up: Array, down: Array) -> Array:
        return lax.psum(jnp.tanh(x @ up) @ down, "model")

    return block(x, w[0], w[1])


BLOCKS = attention, dropout, maximum, router, kernel, recurrence, branch
NEEDING_A_MESH = constrained, manual


def masked_mean(losses: Array, pooled: Array, mask: Array) -> Array:
    return (losses * mask).sum() / mask.sum()


def root_mean_square(losses: Array, pooled: Array, mask: Array) -> Array:
    return jnp.sqrt(jnp.mean(losses**2))


def contrastive(losses: Array, pooled: Array, mask: Array) -> Array:
    return losses.mean() - jnp.trace(jax.nn.log_softmax(pooled @ pooled[::-1].T)) / ROWS


LOSSES = masked_mean, root_mean_square, contrastive
_POLICIES = None, jax.checkpoint_policies.dots_saveable


@dataclass(frozen=True)
class TrainingStep:
    blocks: tuple[Callable[..., Array], ...] = (attention, dropout)
    reduce: Callable[..., Array] = masked_mean
    scanned: bool = True
    checkpoint: Callable[..., Any] = lambda layer: layer

    def loss(self, params: dict[str, Any], batch: dict[str, Array], key: Array) -> Any:
        def layer(x: Array, weights: Array, key: Array) -> Array:
            for block, w in zip(self.blocks, weights):
                x = x + block(x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)), w, key)
            return x

        run, x = self.checkpoint(layer), params["embed"][batch["tokens"]]
        keys = jax.random.split(key, LAYERS)
        if self.scanned:
            x, _ = lax.scan(lambda x, xs: (run(x, *xs), None), x, (params["layers"], keys))
        else:
            for weights, each in zip(params["layers"], keys):
                x = run(x, weights, each)
        scores = jax.nn.log_softmax(x @ params["embed"].T)
        losses = -jnp.take_along_axis(scores, batch["labels"][..., None], -1)[..., 0]
        return self.reduce(losses, jnp.tanh(x.mean(1)), batch["mask"]), losses.mean(1)

    def __call__(self, state: Any, batch: dict[str, Array], key: Array) -> Any:
        """Clipped gradients and momentum, which unlike Adam keeps a gradient's scale visible."""
        params, momentum = state
        metrics, grads = jax.value_and_grad(self.loss, has_aux=True)(params, batch, key)
        norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
        momentum = jax.tree.map(lambda m, g: 0.5 * m + g / jnp.maximum(norm, 0.1), momentum, grads)
        return (jax.tree.map(lambda p, m: p - 0.1 * m, params, momentum), momentum), metrics

    def arguments(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)

        def weights(*shape: int) -> np.ndarray:
            return (0.25 * rng.standard_normal(shape)).astype(np.float32)

        def params() -> dict[str, Any]:
            layers = weights(LAYERS, len(self.blocks), 2, WIDTH, WIDTH)
            embed = weights(VOCABULARY, WIDTH)
            return {"embed": embed, "layers": layers if self.scanned else list(layers)}

        tokens, labels = rng.integers(VOCABULARY, size=(2, ROWS, TOKENS), dtype=np.int32)
        mask = (rng.random((ROWS, TOKENS)) < rng.random((ROWS, 1))).astype(np.float32)
        batch = {"tokens": tokens, "labels": labels, "mask": mask}
        return (params(), params()), batch, jax.random.key(1)


def generate(seed: int, blocks: tuple[Callable[..., Array], ...] = BLOCKS) -> TrainingStep:
    """Consecutive seeds go through the blocks, the losses and both kinds of layers."""
    rng = random.Random(seed)
    step = TrainingStep(
        (blocks[seed % len(blocks)], rng.choice(blocks)), LOSSES[seed % 3], scanned=seed % 2 == 0
    )
    if rng.random() < 0.4:
        policy = rng.choice(_POLICIES)
        return replace(step, checkpoint=lambda layer: jax.checkpoint(layer, policy=policy))
    return step


def random_residuals(layers: list[Layer], rng: random.Random) -> tuple[Residuals, ...]:
    def for_layer(index: int) -> Residuals:
        names = list(layers[index].values)
        saved = [name for name in names if rng.random() < 0.2]
        offloaded = [name for name in names if name not in saved and rng.random() < 0.15]
        return Residuals((index,), tuple(saved), tuple(offloaded))

    return tuple(map(for_layer, range(len(layers))))


def random_rewrites(program: Program, seed: int) -> Rewrites:
    """Of every kind that the program allows, worthwhile or not."""
    rng, variants = random.Random(seed), Variants(program, 1, 1)
    rewrites = replace(PLAIN, ignores_checkpoints=rng.random() < 0.7)
    if rng.random() < 0.7 and variants.batch() is not None and program.options.microbatches != 1:
        parts = rng.choice([n for n in (2, 4) if variants.batch().size % n == 0])
        rewrites = replace(rewrites, microbatches=variants.batch().split(parts))
    layers = program.passes.layers(rewrites)
    rewrites = replace(rewrites, residuals=random_residuals(layers, rng))
    regions = [r for r in chunk_candidates(program.passes.apply(rewrites)) if r.size % 2 == 0]
    if regions and rng.random() < 0.7:
        rewrites = replace(rewrites, chunks=(rng.choice(regions).split(2),))
    state = tuple(pair for pair in variants.optimizer_state if rng.random() < 0.5)
    return replace(rewrites, offloaded_state=state)
