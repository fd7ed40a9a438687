"""Ask the Shardy inside jaxlib for the sharding of every variable of a jaxpr.

A probe after each equation lowers to nothing, but leaves its number on the MLIR operation that
made the variable. The number survives Shardy's pipeline, and the sharding is read beside it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from shardplan import compat
from shardplan.jaxprs import calls
from shardplan.sharding.notation import Spec

Place = tuple[Any, ...]
"""A variable, after the first result of each call or loop that encloses it."""

_probe_p = compat.Primitive("probe")
_probe_p.def_abstract_eval(lambda x, number: x)
_PROBE = "probe."


def _lower_probe(_: Any, x: Any, *, number: int) -> list[Any]:
    if not isinstance(x.owner, ir.Block):
        result = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), ir.OpResult(x).result_number)
        x.owner.attributes[f"{_PROBE}{number}"] = result
    return [x]


mlir.register_lowering(_probe_p, _lower_probe, cacheable=False)


def _with_probes(jaxpr: compat.Jaxpr, outer: Place, places: list[Place]) -> compat.Jaxpr:
    eqns = []
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        if name in calls.WITH_BODIES:
            inside = (*outer, *eqn.outvars[:1])
            bodies = [_with_probes(body, inside, places) for body in calls.bodies(eqn)]
            params = calls.with_bodies(eqn, bodies)
        outvars, probes = list(eqn.outvars), []
        for index, var in enumerate(eqn.outvars):
            if getattr(var.aval, "shape", ()) and name not in calls.WITH_BODIES:
                outvars[index] = made = compat.Var(var.aval)
                number = {"number": len(places)}
                probes.append(eqn.replace([made], [var], _probe_p, number, frozenset()))
                places.append((*outer, var))
        eqns += [eqn.replace(outvars=outvars, params=params), *probes]
    return compat.with_eqns(jaxpr, eqns)


def lower(
    jaxpr: compat.Jaxpr,
    mesh: Mapping[str, int],
    in_specs: Sequence[PartitionSpec | Spec | None],
    out_specs: Sequence[PartitionSpec | None],
) -> ir.Module:
    """The module that plain ``jax.jit`` hands to Shardy."""
    abstract = AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))

    def sharding(spec: PartitionSpec | Spec | None) -> NamedSharding | None:
        given = PartitionSpec() if isinstance(spec, Spec) else spec
        return None if given is None else NamedSharding(abstract, given)

    jitted = jax.jit(
        lambda *args: compat.evaluate(jaxpr, *args),
        in_shardings=[*map(sharding, in_specs)],
        out_shardings=[*map(sharding, out_specs)],
        keep_unused=True,
    )
    with compat.ambient_mesh(abstract):
        traced = jitted.trace(*(compat.plain_aval(var.aval) for var in jaxpr.invars))
        module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
    text = str(module)
    for index, spec in enumerate(in_specs):
        if isinstance(spec, Spec):  # JAX has no way to say priorities or open axes
            argument = rf"(%arg{index}: [^%]*?#sdy.sharding<@\w+, )[^>]*"
            text = re.sub(argument, rf"\g<1>{spec}", text, count=1)
    return ir.Module.parse(text, module.context)


def run_pipeline(module: ir.Module) -> None:
    manager = PassManager.parse("builtin.module(sdy-propagation-pipeline)", module.context)
    manager.enable_verifier(False)
    manager.run(module.operation)


def _operations(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner
                yield from _operations(inner)


def _sharding(attributes: Any, index: int = 0) -> str | None:
    """The dimensions of one result's sharding, or None if it is replicated."""
    found = next((attributes[k] for k in ("sdy.sharding", "sharding") if k in attributes), None)
    dims = re.findall(r"\[(?:\{[^{}]*\}(?:, )?)*\]", str(found))[index] if found else ""
    return dims if '"' in dims else None


def _sharding_of(result: Any, functions: Any) -> str | None:
    """Some primitives lower to a call; their variable is what the function returns."""
    op, index = result.owner, ir.OpResult(result).result_number
    if op.operation.name == "func.call":
        *_, returns = functions[op.attributes["callee"].value].regions[0].blocks[0]
        return _sharding_of(returns.operands[index], functions)
    return _sharding(op.attributes, index)


def shardings(
    jaxpr: compat.Jaxpr,
    mesh: Mapping[str, int],
    in_specs: Sequence[PartitionSpec | Spec | None],
    out_specs: Sequence[PartitionSpec | None],
) -> dict[Place, set[str | None]]:
    """Shardy's answers, one for each use of a constant. The boundary is at ``(side, index)``."""
    places: list[Place] = []
    module = lower(_with_probes(jaxpr, (), places), mesh, in_specs, out_specs)
    run_pipeline(module)
    found: dict[Place, set[str | None]] = {}
    functions = ir.SymbolTable(module.operation)
    for op in _operations(module.operation):
        for name in [name for name in op.attributes if name.startswith(_PROBE)]:
            result = op.results[op.attributes[name].value]
            place = places[int(name.removeprefix(_PROBE))]
            found.setdefault(place, set()).add(_sharding_of(result, functions))
    main: Any = functions["main"].attributes
    for side, key, specs in (("input", "arg_attrs", in_specs), ("output", "res_attrs", out_specs)):
        listed = list(main[key]) if key in main else [{}] * len(specs)
        for index, attributes in enumerate(listed[len(listed) - len(specs) :]):
            found[side, index] = {_sharding(attributes)}
    return found
