"""Users' own hijax types. Plain ``jax.jit`` is the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import hijax as private
from jax.experimental import hijax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, compiled_wire_bytes, make_mesh, normal, shaped
from tests.support.counting import counting

MESH = {"x": 4}
W, X = normal(16, 16, scale=0.3), normal(8, 16, seed=1)
HiPrim = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
Box = getattr(private, "Box", None)
needs_box = pytest.mark.skipif(Box is None, reason="this JAX has no mutable hijax types")
both_ways = pytest.mark.parametrize("search", [False, True])


@dataclasses.dataclass(frozen=True)
class Packed:
    codes: object
    steps: object


@dataclasses.dataclass(frozen=True)
class PackedType(hijax.HiType):
    """A matrix of 8-bit codes with a step for each column. Its tangent is a plain matrix."""

    shape: tuple
    mat = hijax.ShapedArray((), jnp.dtype("float32")).mat  # control flow asks for it

    def lo_ty(self):
        return [
            hijax.ShapedArray(self.shape, jnp.dtype("int8")),
            hijax.ShapedArray(self.shape[1:], jnp.dtype("float32")),
        ]

    def lower_val(self, value):
        return [value.codes, value.steps]

    def raise_val(self, codes, steps):
        return Packed(codes, steps)

    def to_tangent_aval(self):
        return hijax.ShapedArray(self.shape, jnp.dtype("float32"))

    def str_short(self, *_, **__):
        return f"packed{self.shape}"


hijax.register_hitype(Packed, lambda value: PackedType(value.codes.shape))


class StraightThrough(HiPrim):
    def __init__(self, source, target):
        self.in_avals, self.out_aval, self.params = (source,), target, {"target": target}
        super().__init__()

    def jvp(self, primals, tangents):
        return self(*primals), tangents[0]

    def vjp_fwd(self, nonzeros, value):
        return self(value), None

    def vjp_bwd_retval(self, residuals, cotangent):
        return (cotangent,)


class Pack(StraightThrough):
    def expand(self, w):
        steps = jnp.abs(w).max(0) / 127
        return Packed(jnp.round(w / steps).astype("int8"), steps)


class Unpack(StraightThrough):
    def expand(self, value):
        return value.codes * value.steps


def pack(w):
    return Pack(jax.typeof(w), PackedType(w.shape))(w)


def unpack(value):
    return Unpack(jax.typeof(value), jax.typeof(value).to_tangent_aval())(value)


def plain(tree):
    return jax.tree.map(lambda x: vars(x) if isinstance(x, Packed) else x, tree)


def loss(w, x):
    return jnp.tanh(x @ unpack(w)).sum()


def train(w, x):
    return pack(unpack(w) - 0.01 * jax.grad(loss)(w, x))


def carried(w, x):
    def layer(w, row):
        return pack(unpack(w) * 0.5), row @ unpack(w)

    return lax.scan(layer, w, x)


def chosen(w, x):
    return lax.cond(x.sum() > 0, lambda: w, lambda: pack(-unpack(w)))


def closing_over(_, x):
    return loss(CONSTANT, x)


CONSTANT = Packed(jnp.arange(256).reshape(16, 16).astype("int8"), jnp.full(16, 1e-3, "float32"))


@both_ways
@pytest.mark.parametrize("fn", [loss, train, carried, chosen, closing_over])
def test_a_type_is_an_argument_a_result_a_carry_or_a_constant(fn, search):
    step = sp.jit(fn, mesh=MESH, search=search, in_shardings=(None, P("x")))
    expected = plain(jax.jit(fn)(pack(W), X))
    for _ in range(3):  # a warm call too
        assert_close(plain(step(pack(W), X)), expected)
    assert_close(plain(jax.jit(step)(pack(W), X)), expected)


def test_its_arrays_are_pinned_donated_made_and_saved(tmp_path):
    pins = (P(None, "x"), P("x")), P()
    step = sp.jit(train, mesh=MESH, in_shardings=pins, donate_argnums=0)
    plan = step.plan(Packed(shaped(16, 16, dtype="int8"), shaped(16)), shaped(8, 16))
    assert [value.path for value in plan.find("w/*")] == ["w/0", "w/1"]
    plan.save(tmp_path / "plan.json")
    loaded = sp.load(tmp_path / "plan.json")
    assert loaded.template(pack(W)).steps.sharding.spec == P("x")
    expected = plain(jax.jit(train)(jax.jit(train)(pack(W), X), X))
    for each in (step, sp.jit(train, plan=loaded, donate_argnums=0)):
        first = loaded.init(pack, W)
        assert first.codes.sharding.spec == P(None, "x")
        assert each.verify(first, X).compare_values()
        second = each(first, X)
        assert first.codes.is_deleted()
        with counting() as counts:
            third = each(second, X)
        assert not counts.compilations
        assert_close(plain(third), expected)
    assert step.eval_shape(third, X).codes.sharding.spec == P(None, "x")
    assert "train" in str(step.audit(third, X))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_outer_jit_runs_the_plan(axis_type):
    mesh = make_mesh(axis_type, **MESH)
    step = sp.jit(loss, mesh=mesh, in_shardings=(None, P("x")))
    w, x = pack(W), jax.device_put(X, NamedSharding(mesh, P()))
    outer = jax.jit(lambda w, x: 2 * step(w, x))
    with jax.set_mesh(mesh):
        value, sent = outer(w, x), compiled_wire_bytes(outer.lower(w, x))
    assert_close(value, 2 * loss(w, X))
    assert sent == step.plan(w, x).cost.wire_bytes > 0


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_outer_gradient_follows_the_types_own_rules(around):
    """The rounding in ``pack`` has no derivative, so a gradient of the arrays would be zero."""

    def inside(w, x):
        return loss(pack(w), x)

    for fn, w in ((loss, pack(W)), (inside, W)):
        step = sp.jit(fn, mesh=MESH, in_shardings=(None, P("x")))
        expected = jax.grad(fn, (0, 1))(w, X)
        assert np.abs(expected[0]).max() > 1
        assert_close(jax.grad(around(step), (0, 1))(w, X), expected)
        assert_close(jax.jit(jax.grad(around(step), (0, 1)))(w, X), expected)


def test_refs_and_outer_values_may_be_closed_over_beside_a_type():
    def total_after(jit):
        total = jax.new_ref(jnp.zeros((), device=NamedSharding(make_mesh(**MESH), P())))

        @jax.jit
        def outer(w, x, scale):
            def add(w, x):
                total[...] += scale * loss(w, x)

            jit(add)(w, x)

        for scale in (1.0, 2.0):
            outer(pack(W), X, scale)
        return total[...]

    assert_close(total_after(sp.jit(mesh=MESH)), total_after(jax.jit))


def test_a_closed_over_tracer_of_a_type_is_refused():
    with pytest.raises(sp.ShardplanError, match=r"closes over .*packed.*Pass it as an argument"):
        jax.jit(lambda w: sp.jit(lambda x: loss(w, x), mesh=MESH)(X))(pack(W))


@needs_box
@both_ways
@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_a_box_is_updated_and_may_change_its_type(around, search):
    def note(weights, log, x):
        weights.set(train(weights.get(), x))
        log.set({"rows": x * 2, "before": log.get()})
        return loss(weights.get(), x)

    def run(step):
        boxes = Box(pack(W)), Box(None)
        return [step(*boxes, X) for _ in range(2)], plain([box.get() for box in boxes])

    step = sp.jit(note, mesh=MESH, search=search, in_shardings=(None, None, P("x")))
    assert_close(run(around(step)), run(jax.jit(note)))


def add_to(box, x):
    box.set(box.get() + x)


@needs_box
def test_only_a_call_updates_a_box():
    box, step = Box(jnp.asarray(X)), sp.jit(add_to, mesh=MESH, in_shardings=P("x"))
    assert step.verify(box, X).compare_values()
    assert "add_to" in str(step.audit(box, X))
    assert step.eval_shape(box, X) is None
    assert_close(box.get(), X)
    jax.jit(lambda x: step(box, x))(X)
    assert_close(box.get(), 2 * X)


@needs_box
def test_a_box_whose_update_would_be_lost_is_refused():
    box = Box(jnp.asarray(X))
    with pytest.raises(sp.ShardplanError, match=r"closes over .* mutable"):
        sp.jit(lambda x: add_to(box, x), mesh=MESH)(X)
    with pytest.raises(sp.ShardplanError, match=r"Argument b is a Box .* once"):
        sp.jit(lambda a, b: add_to(a, b.get()), mesh=MESH)(box, box)
    with pytest.raises(sp.ShardplanError, match=r"result of .* is a mutable"):
        sp.jit(lambda x: Box(x), mesh=MESH)(X)
    with pytest.raises(sp.ShardplanError, match=r"would lose what is written"):
        sp.jit(lambda log, x: log.append("x", x), mesh=MESH)(private.Log(), X)


@pytest.mark.parametrize("inner", [lambda w: loss(pack(w), X), lambda w: jax.nn.relu(X @ w).sum()])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_a_closed_over_ref_is_written_once_under_an_outer_gradient(inner, around):
    def gradients_and_calls(jit):
        calls = jax.new_ref(jnp.zeros((), device=NamedSharding(make_mesh(**MESH), P())))

        def counted(w):
            calls[...] += 1
            return calls[...] * inner(w)

        f = jit(counted)
        return around(jax.grad(f))(W), around(f)(W), calls[...]

    assert_close(gradients_and_calls(sp.jit(mesh=MESH)), gradients_and_calls(jax.jit))
