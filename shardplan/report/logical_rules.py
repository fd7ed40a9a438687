"""A table of Flax's logical axis rules, as Python and as YAML."""

from __future__ import annotations

import json
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from shardplan.cost.total import Cost
from shardplan.record.schema import Record
from shardplan.report import summary
from shardplan.report.export import comment, rewrites_left_out
from shardplan.report.text import Text, axes_source, literal, used_axes
from shardplan.units import format_bytes, format_seconds

MeshAxes = str | Sequence[str] | None
Rule = tuple[str, MeshAxes]


def axes_of(entry: MeshAxes) -> tuple[str, ...]:
    """The mesh axes of a rule, or of one dimension of a ``PartitionSpec``."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return (entry,) if isinstance(entry, str) else tuple(axis for axis in entry if axis)


class LogicalRules:
    """The logical axis rules that come nearest to a plan. It prints as Python source."""

    def __init__(
        self,
        rules: Sequence[Rule],
        cost: Cost,
        plan: Record,
        *,
        present: Sequence[Rule],
        held: Sequence[str],
        unruled: Sequence[str],
    ) -> None:
        self.rules = tuple(rules)
        """The table, for ``nn.logical_axis_rules`` or ``nnx.logical_axis_rules``."""
        self.cost = cost
        """The predicted cost of the function as it is written, propagated under these rules."""
        self._comments = _comments(cost, plan, held, unruled) + _changes(present, rules)

    def to_python(self) -> str:
        """Source that defines ``logical_axis_rules``."""
        rows = "".join(f"    ({literal(name)}, {_source(axes)}),\n" for name, axes in self.rules)
        return Text(f"{self._comments}logical_axis_rules = (\n{rows})\n")

    def to_yaml(self) -> str:
        """The rules as YAML, in the form of MaxText's configuration."""
        rows = "".join(f"  - {json.dumps([name, axes_of(axes)])}\n" for name, axes in self.rules)
        return Text(f"{self._comments}logical_axis_rules:\n{rows}")

    def __repr__(self) -> str:
        return str(self.to_python())


def _source(entry: MeshAxes) -> str:
    if entry is PartitionSpec.UNCONSTRAINED:
        return "jax.sharding.PartitionSpec.UNCONSTRAINED"
    return axes_source(axes_of(entry))


def _changes(present: Sequence[Rule], rules: Sequence[Rule]) -> str:
    """Write a comment that names the rules which differ from those in force."""
    before, after = ([(name, axes_of(axes)) for name, axes in each] for each in (present, rules))
    if not before:
        return ""
    if names := [*dict.fromkeys(name for name, axes in after if (name, axes) not in before)]:
        return "#\n" + comment(f"Changed from the rules in force: {', '.join(names)}.")
    order = "" if before == after else ", but for their order and alternatives"
    return "#\n" + comment(f"These are the rules in force{order}.")


def _comments(cost: Cost, plan: Record, held: Sequence[str], unruled: Sequence[str]) -> str:
    mesh = used_axes(plan.header.mesh) or "one device"
    text = comment(f"The rules nearest to the plan of {plan.header.name}, on {mesh}.")
    text += f"#\n# {'predicted':<11} {'time':>11} {'peak':>11} {'sent':>11}\n"
    for label, each in (("the plan", plan.cost), ("these rules", cost)):
        sizes = (f"{format_bytes(size):>11}" for size in (each.peak_memory, each.wire_bytes))
        text += f"# {label:<11} {format_seconds(each.seconds):>11} {' '.join(sizes)}\n"
    notes = [
        "Arguments without logical names are priced in the plan's shardings, and what the rules "
        "leave open as shardplan propagates it. XLA may do otherwise."
    ]
    if cost.peak_memory > (limit := summary.memory_limit(plan)):
        notes.append(f"Under these rules the step does not fit in {format_bytes(limit)}.")
    if held:
        notes.append(f"Not varied, since more than constraints depend on them: {', '.join(held)}.")
    if unruled:
        notes.append(
            "Priced as they are, since they do not follow the rules in force at the call: the "
            f"constraints at {', '.join(unruled)}."
        )
    return text + "#\n" + "".join(map(comment, notes)) + rewrites_left_out(plan, "rules")
