"""Which axes of a Pallas kernel's grid can be shared out among devices.

A device that takes a run of steps along one axis gives the same blocks as one device would, if:

1. Each array either ignores the axis, or has one dimension whose blocks the axis walks from end
   to end: its index is the step, or the step divided by a constant (grouped heads).
2. The axis walks every result, so that no block is revisited from another device.
3. The kernel never asks for its position along the axis, since each device counts from zero.
4. No step passes anything to the next along the axis: the kernel declares it ``"parallel"``, or
   overwrites its scratch before reading it, at the start of each step or of each inner sweep.
5. The kernel has no effect but on its refs, and an aliased input is walked as its result is.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Literal
from shardplan.jaxprs.walk import all_eqns, inner_jaxprs
from shardplan.rules.signature import OpSignature


class Walk(NamedTuple):
    """A grid axis whose steps can be shared out."""

    axis: int
    size: int
    """The most runs that its steps can be divided into."""
    dims: tuple[int | None, ...]
    """The dimension that it walks in each operand and result."""


def independent_walks(signature: OpSignature) -> list[Walk]:
    params = signature.params
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    is_random = any(eqn.primitive.name.startswith("prng_") for eqn in all_eqns(kernel))
    if is_random or signature.eqn.effects or not compat.has_only_ref_effects(kernel):
        return []
    if params.get("mesh") is not None:
        return []
    parallel, inputs, found = compat.parallel_axes(params), len(signature.operands), []
    for axis in range(len(mapping.grid)):
        walk = walk_along(signature, axis)
        if (
            walk is not None
            and None not in walk.dims[inputs:]
            and not reads_position(params, axis)
            and (axis in parallel or _starts_afresh(params, axis))
            and all(
                walk.dims[mapping.num_dynamic_grid_bounds + source] == walk.dims[inputs + result]
                for source, result in params["input_output_aliases"]
            )
        ):
            found.append(walk)
    return found


def walk_along(signature: OpSignature, axis: int, *, other_uses: bool = False) -> Walk | None:
    """Check the module's first condition. With ``other_uses``, index maps may compute on steps."""
    mapping = signature.params["grid_mapping"]
    steps = size = mapping.grid[axis]
    if not isinstance(steps, int):
        return None
    skipped = len(signature.tensors) - len(mapping.block_mappings)  # grid bounds and prefetches
    dims: list[int | None] = [None] * skipped
    for block, tensor in zip(mapping.block_mappings, signature.tensors[skipped:]):
        index_map = block.index_map_jaxpr
        step = index_map.invars[axis]
        divisors = {id(step): 1}
        for eqn in index_map.eqns:
            if eqn.invars and eqn.invars[0] is step and (divisor := _divisor(eqn)):
                divisors[id(eqn.outvars[0])] = divisor
            elif not other_uses and any(id(atom) in divisors for atom in eqn.invars):
                return None
        walked = [dim for dim, atom in enumerate(index_map.outvars) if id(atom) in divisors]
        lengths = list(map(compat.block_size, block.block_shape))
        if len(walked) > 1 or (walked and None in lengths):
            return None
        if walked and divisors[id(index_map.outvars[walked[0]])] >= steps:
            walked = []  # every step is at its first block
        for dim in walked:
            blocks, rest = divmod(steps, divisors[id(index_map.outvars[dim])])
            if rest or blocks * (lengths[dim] or 0) != tensor.shape[dim]:
                return None
            size = math.gcd(size, blocks)
        dims.append(walked[0] if walked else None)
    return Walk(axis, size, tuple(dims)) if size > 1 else None


def open_ended_dims(signature: OpSignature) -> dict[int, int]:
    """For each array, the dimension whose blocks are picked by a grid axis of dynamic length.

    In a grouped product those are the rows. Its groups are picked too, but their blocks drop them.
    """
    mapping = signature.params["grid_mapping"]
    axes = [axis for axis, steps in enumerate(mapping.grid) if not isinstance(steps, int)]
    skipped, found = len(signature.tensors) - len(mapping.block_mappings), {}
    for position, block in enumerate(mapping.block_mappings if axes else (), skipped):
        index_map = block.index_map_jaxpr
        follows = {id(index_map.invars[axis]) for axis in axes}
        for eqn in index_map.eqns:
            if any(id(atom) in follows for atom in eqn.invars):
                follows.update(map(id, eqn.outvars))
        if dims := [d for d in compat.block_dims(block) if id(index_map.outvars[d]) in follows]:
            found[position] = dims[0]
    return found


def _divisor(eqn: Eqn) -> int | None:
    """The constant that ``eqn`` divides its first operand by."""
    divides = eqn.primitive.name == "div" or eqn.params.get("name") == "floor_divide"
    if divides and len(eqn.invars) == 2 and isinstance(eqn.invars[1], Literal):
        return max(int(eqn.invars[1].val), 0)
    return None


def reads_position(params: dict[str, Any], axis: int) -> bool:
    """Whether a kernel asks where it is along a grid axis, which a shorter grid would change."""
    mapping = params["grid_mapping"]
    if axis in mapping.vmapped_dims:
        return False
    number = compat.user_axes(mapping).index(axis)
    for eqn in all_eqns(params["jaxpr"]):
        name = eqn.primitive.name
        if name == "axis_index" or (
            name in ("program_id", "num_programs") and eqn.params["axis"] == number
        ):
            return True
    return False


def _starts_afresh(params: dict[str, Any], axis: int) -> bool:
    """Whether no step along ``axis`` reads what an earlier one wrote: the fourth condition."""
    mapping, kernel = params["grid_mapping"], params["jaxpr"]
    inputs = mapping.num_index_operands + mapping.num_inputs
    if any(_is_written(kernel, ref) for ref in kernel.invars[:inputs]):
        return False
    inner = [number for number, a in enumerate(compat.user_axes(mapping)) if a > axis]
    scratch = kernel.invars[inputs + mapping.num_outputs :]
    return all(_is_reset(kernel, ref, inner) for ref in scratch)


def _is_written(jaxpr: Jaxpr, ref: Any) -> bool:
    """Whether ``jaxpr`` may write ``ref``. Any use that is not plainly a read counts."""
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        for index in (i for i, atom in enumerate(eqn.invars) if atom is ref):
            if name in ("cond", "scan", "jit"):  # a cond's first operand picks the branch
                bodies = inner_jaxprs(eqn)
                if any(_is_written(b, b.invars[index - (name == "cond")]) for b in bodies):
                    return True
            elif name == "while":
                cond, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
                at = index - eqn.params["cond_nconsts"]
                if (
                    _is_written(cond, cond.invars[index])
                    if at < 0
                    else _is_written(body, body.invars[at])
                ):
                    return True
            elif name not in ("get", "masked_load"):
                return True
    return False


def _is_reset(jaxpr: Jaxpr, ref: Any, inner: list[int]) -> bool:
    """Whether the first use of ``ref`` overwrites it, always or at step 0 of an ``inner`` axis."""
    first = next((eqn for eqn in jaxpr.eqns if any(atom is ref for atom in eqn.invars)), None)
    if first is None:
        return False
    if first.primitive.name == "cond" and _first_step_of(jaxpr, first.invars[0]) in inner:
        taken = first.params["branches"][1]
        places = [i for i, atom in enumerate(first.invars[1:]) if atom is ref]
        return len(places) == 1 and _is_reset(taken, taken.invars[places[0]], [])
    if not compat.is_full_write(first):
        return False
    reads = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return not any(atom is first.outvars[0] for atom in reads)  # a write returns the old contents


def _first_step_of(jaxpr: Jaxpr, index: Any) -> int | None:
    """Return ``n`` if the branch ``index`` is ``program_id(n) == 0``, and otherwise None."""
    makers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    for name in ("convert_element_type", "eq", "program_id"):
        eqn = makers.get(id(index))
        if eqn is None or eqn.primitive.name != name:
            return None
        if name == "program_id":
            return int(eqn.params["axis"])
        if name == "eq" and not (isinstance(eqn.invars[1], Literal) and eqn.invars[1].val == 0):
            return None
        index = eqn.invars[0]
    return None
