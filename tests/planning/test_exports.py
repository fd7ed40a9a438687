"""What a plan exports: folded shardings, and logical axis rules."""

import collections
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import yaml
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import (
    assert_close,
    compiled_wire_bytes,
    make_mesh,
    normal,
    on_one_device,
    shaped,
)

CHIP = sp.Hardware(1e12, "1GiB", 1e11, 1e10, 1e-7)
MESH = {"data": 4, "model": 2}
Moments = collections.namedtuple("Moments", "nu mu")


def run(source):
    names = {}
    exec(source, names)
    return names


def plan_of_tree(specs):
    """A plan with these specs for its argument and its result."""
    shapes = jax.tree.map(lambda _: shaped(8, 8), specs)
    return sp.jit(lambda x: x, mesh=MESH, in_shardings=(specs,), donate_argnums=0).plan(shapes)


@pytest.mark.parametrize("held_in", ["list", "numbers", "names", "object"])
def test_the_source_does_not_grow_with_the_layers(held_in):
    def plan(n):
        layers = [{"q": P("data"), "k": P("data"), "o": P(None, "model")}] * n
        layers[0] = {"q": P(), "k": P(), "o": P()}
        names = {f"layer_{i}_attention": layer for i, layer in enumerate(layers)}
        params = {
            "list": layers,
            "numbers": dict(enumerate(layers)),
            "names": names,
            "object": collections.OrderedDict(sorted(names.items())),
        }[held_in]
        return plan_of_tree({"params": params, "moments": Moments(params, params)})

    few, many = plan(4), plan(40)
    assert many.to_python().count('P(None, "model")') == 1
    assert len(many.to_python()) < len(few.to_python()) + 80
    names = run(many.to_python())
    assert names["like"](many.in_shardings, names["in_shardings"]) == many.in_shardings


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([P(), P("data"), P(None, ("data", "model")), None])
    kinds = [random_tree(rng, depth - 1) for _ in range(rng.choice([1, 2]))]
    size = rng.choice([0, 1, 2, 5, 12] if depth == 1 else [1, 2, 3, 4])
    children = [kinds[i % len(kinds)] if rng.random() < 0.9 else kinds[0] for i in range(size)]
    numbers = rng.choice([range(12), range(1, 36, 3), rng.sample(range(99), 12)])
    form = rng.choice(["{}", "l_{}", "0{}", "{{x}}{}", 'a"{}\n', "in", "in{}", "a1b{}"])
    keys = [form.format(i) for i in numbers]
    return rng.choice(
        [
            children,
            tuple(children),
            dict(zip(numbers, children)),
            dict(zip(keys, children)),
            collections.OrderedDict(zip(keys, children)),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_folded_source_gives_the_plans_own_trees(seed):
    plan = plan_of_tree([P(), random_tree(random.Random(seed), 3)])
    names = run(plan.to_python())
    assert names["in_shardings"] == plan.in_shardings
    assert names["out_shardings"] == plan.out_shardings


class Model(nn.Module):
    width: int = 256

    @nn.compact
    def __call__(self, x):
        def dense(size, names):
            init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)
            return nn.Dense(size, use_bias=False, kernel_init=init)

        for _ in range(2):
            hidden = dense(self.width, ("embed", "mlp"))(x)
            hidden = nn.with_logical_constraint(jnp.tanh(hidden), ("batch", "mlp"))
            x = x + dense(x.shape[1], ("mlp", "embed"))(hidden)
            x = nn.with_logical_constraint(x, ("batch", "embed"))
        return x


def training(batch, features=64, width=256):
    model, x = Model(width), shaped(batch, features)

    def step(params, x):
        grads = jax.grad(lambda params: jnp.mean(model.apply(params, x) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    return step, jax.eval_shape(model.init, jax.random.key(0), x), x


def planned(step, *args, rules=(), **options):
    with nn.logical_axis_rules(rules):
        options = {"mesh": MESH, "hardware": CHIP, "donate_argnums": 0} | options
        return sp.jit(step, **options).plan(*args)


def test_the_rules_of_a_propagated_plan_are_those_that_made_it():
    rules = (("batch", "data"), ("unused", "model"), ("embed", "data"), ("mlp", "model"))
    plan = planned(*training(64), rules=rules, in_shardings=(None, P("data")))
    found = plan.logical_rules()
    assert found.rules == rules
    assert found.cost == plan.cost
    assert "These are the rules in force." in str(found)


def test_the_export_names_the_rules_that_changed():
    rules = (("batch", "data"), ("embed", None), ("mlp", "model"), ("unused", "model"))
    options = {"search": True, "ignore": ("constraints", "metadata")}
    found = planned(*training(4096, 64, 64), rules=rules, **options).logical_rules()
    changed = [name for name, axes in found.rules if (name, axes) not in rules]
    assert "batch" in changed and "unused" not in changed
    assert f"# Changed from the rules in force: {', '.join(changed)}.\n" in found.to_yaml()


@pytest.mark.parametrize(
    ("sizes", "sharded", "error"),
    [
        ((4096, 64, 64), {"batch"}, 0.01),
        ((16, 64, 4096), {"mlp"}, 0.01),
        # Here operands disagree, and XLA places the reshards otherwise than propagation does.
        ((1024, 512, 512), {"batch", "mlp"}, 0.15),
    ],
)
def test_rules_from_a_search_cost_under_plain_jit_what_they_say(sizes, sharded, error):
    step, params, x = training(*sizes)
    plan = planned(step, params, x, search=True, recompute=False)
    found = plan.logical_rules()
    assert {name for name, axes in found.rules if axes} >= sharded
    assert found.cost.seconds <= 1.05 * plan.cost.seconds

    mesh, rules = make_mesh(**MESH), run(str(found))["logical_axis_rules"]
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
        state = nn.logical_to_mesh_sharding(nn.get_partition_spec(params), mesh)
        plain = jax.jit(step, in_shardings=(state, plan.in_shardings[1]), out_shardings=state)
        sent = compiled_wire_bytes(plain.lower(params, x))
    assert sent == pytest.approx(found.cost.wire_bytes, rel=error)
    pins = None, plan.in_shardings[1]
    assert planned(step, params, x, rules=rules, in_shardings=pins).cost == found.cost
    listed = yaml.safe_load(str(found.to_yaml()))["logical_axis_rules"]
    assert [P(tuple(axes)) for _, axes in listed] == [P(axes or ()) for _, axes in rules]


def test_fsdp_needs_the_batch_before_the_weights_names():
    step, params, x = training(4096, 256, 256)
    pins = sp.by_path({"*0/kernel": P("x"), "*2/kernel": P("x"), "*": P(None, "x")}), P("x")
    plan = planned(step, params, x, mesh={"x": 8}, in_shardings=pins, search=True)
    rules = plan.logical_rules().rules
    assert nn.logical_to_mesh_axes(("embed", "mlp"), rules) == P("x", None)
    assert nn.logical_to_mesh_axes(("batch", "embed"), rules) == P("x", None)


def test_rules_reach_constraints_in_functions_that_jax_has_cached():
    @jax.jit
    def inner(x):
        return nn.with_logical_constraint(jnp.sin(x), ("rows", "columns"))

    plan = planned(lambda x: inner(inner(x)), shaped(64, 64), in_shardings=P("model", "data"))
    found = plan.logical_rules()
    assert dict(found.rules) == {"rows": "model", "columns": "data"}
    assert found.cost.wire_bytes == 0


def test_names_in_a_shard_map_and_constraints_outside_the_rules_are_told():
    def step(w, x):
        spec = nn.logical_to_mesh_axes(("batch", None))
        x = jax.shard_map(jnp.sin, in_specs=spec, out_specs=spec)(x)
        x = nn.with_logical_constraint(x @ w.value, ("batch", "mlp"))
        return jax.lax.with_sharding_constraint(x, P("data", "model"))

    weight = nn.LogicallyPartitioned(shaped(64, 64), ("embed", "mlp"))
    pins = (P(None, "model"), P("data"))
    rules = [("batch", "data"), ("embed", "model")]
    found = planned(step, weight, shaped(64, 64), rules=rules, in_shardings=pins).logical_rules()
    assert dict(found.rules)["batch"] == "data"
    assert "depend on them: batch." in str(found)
    assert str(found).count("test_exports.py:") == 1


def test_nnx_rules_never_give_an_array_one_axis_twice_or_an_uneven_shard():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def variable(names, *shape):
        return nnx.Param(normal(*shape), out_sharding=names, eager_sharding=False)

    state = {
        "a": variable(("p", "q"), 64, 64),
        "b": variable(("q", "r"), 64, 32),
        "c": variable(("r", "model"), 6, 2),
    }
    pins = sp.by_path({"a": P("data"), "b": P("data"), "c": P()})

    def step(state):
        return jax.tree.map(jnp.sin, state)

    rules = planned(step, state, in_shardings=(pins,)).logical_rules().rules
    assert dict(rules) == {"p": "data", "q": None, "r": None}
    with nnx.logical_axis_rules(rules):
        result = sp.jit(step, mesh=MESH)(state)
    assert result["a"][...].sharding.is_equivalent_to(
        NamedSharding(make_mesh(**MESH), P("data")), 2
    )
    assert_close(result, on_one_device(step, state))


def test_both_exports_name_the_rewrites_that_they_leave_out():
    plan = planned(*training(512), search=True, microbatches=4)
    assert plan.rewrites
    for source in (plan.to_python(), str(plan.logical_rules())):
        assert "# - microbatch, " in source
        run(source)
    assert "rewrites" not in planned(*training(512)).to_python()


def test_rules_need_names_and_a_function(tmp_path):
    plan = planned(jnp.sin, shaped(8))
    with pytest.raises(sp.ShardplanError, match="no logical axis names"):
        plan.logical_rules()
    step, params, x = training(4096)
    plan = planned(step, params, x, search=True)
    plan.save(tmp_path / "plan.json")
    loaded = sp.load(tmp_path / "plan.json")
    with pytest.raises(sp.ShardplanError, match="plan=loaded"):
        loaded.logical_rules()
    assert planned(step, params, x, plan=loaded).logical_rules().rules == plan.logical_rules().rules
