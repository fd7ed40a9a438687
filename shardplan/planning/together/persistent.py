"""The arrays that stay on the devices between calls, and which steps take or return each.

For ``prefill(params, tokens) -> cache`` and ``decode(params, cache, token) -> (cache, token)``:

    A weight        an input of both, since it is the same object in both calls
    A cache array   an output of prefill, and an input and an output of decode, whose state it is
    tokens, token   not persistent: a lone array that is neither shared nor state comes and goes
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import tree_util

from shardplan.errors import ShardplanError
from shardplan.graph.ir import Graph, Op
from shardplan.program import Program
from shardplan.rules.signature import Tensor
from shardplan.sharding.axes import flat
from shardplan.sharding.tensor import Dim, Sharding
from shardplan.trace.arguments import Arguments
from shardplan.trace.state import match_state


class Port(NamedTuple):
    """An input or an output of one step."""

    step: int
    is_output: bool
    position: int

    def op_in(self, graph: Graph) -> Op:
        return (graph.outputs if self.is_output else graph.inputs)[self.position]

    def name_in(self, program: Program) -> str:
        path = (program.outputs if self.is_output else program.inputs)[self.position].path
        return f"{path} of {program.options.name}"


Link = tuple[Port, Port]


@dataclass(frozen=True, eq=False)
class Persistent:
    """An array that stays on the devices between calls. Its ports must be sharded alike."""

    ports: tuple[Port, ...]
    tensor: Tensor
    pin: Sharding | None
    """All that the user's pins ask of its ports."""
    pinned: frozenset[Port]

    @property
    def is_shared(self) -> bool:
        return len({port.step for port in self.ports}) > 1

    def held_beside(self, step: int) -> int:
        """How many of these arrays are not that step's. One shape can stand for several."""
        counts = Counter((port.step, port.is_output) for port in self.ports)
        taken = max(count for (_, is_output), count in counts.items() if not is_output)
        return max(0, taken - max(counts[step, False], counts[step, True]))


def persistent_arrays(
    programs: Sequence[Program], arguments: Sequence[Arguments], graphs: Sequence[Graph]
) -> list[Persistent]:
    """Find the arrays that stay between calls. ``graphs`` have only the user's own pins."""
    same = list(_same_objects(programs, arguments))
    links = [*same, *_handed_over(programs, arguments, same)]
    for step, (program, given) in enumerate(zip(programs, arguments)):
        links += [(Port(step, False, i), Port(step, True, o)) for i, o in _state(program)]
        links += [(Port(step, False, i),) * 2 for i in _in_trees(program, given)]
    found = []
    for ports in _connected(links):
        ops = {port: port.op_in(graphs[port.step]) for port in ports}
        pins = {port: op.signature.pin for port, op in ops.items() if op.signature.pin}
        if len({port.step for port in ports}) == 1 and _common_pin(pins.values()) is None:
            # A step may return its own state in another sharding, if the user insists.
            pins = {port: pin for port, pin in pins.items() if not port.is_output}
            ports = [port for port in ports if not (port.is_output and ops[port].signature.pin)]
        pin = _common_pin(pins.values())
        if pins and pin is None:
            listed = (f"{port.name_in(programs[port.step])} to {to}" for port, to in pins.items())
            raise ShardplanError(
                f"One array is pinned in ways that disagree: {', '.join(listed)}. Steps that are "
                "planned together give it one sharding. Pin it alike, or in one step only."
            )
        tensor = ops[ports[0]].signature.results[0]
        found.append(Persistent(tuple(ports), tensor, pin, frozenset(pins)))
    return found


def _state(program: Program) -> list[tuple[int, int]]:
    return sorted({*program.state, *program.kept})


def _same_objects(programs: Sequence[Program], arguments: Sequence[Arguments]) -> Iterator[Link]:
    places: dict[tuple[int, tuple[int, ...]], list[Port]] = defaultdict(list)
    for step, (program, given) in enumerate(zip(programs, arguments)):
        leaves = zip([*program.traced.refs, *given.arrays], program.traced.jaxpr.in_avals)
        for index, (leaf, aval) in enumerate(leaves):
            if shape := getattr(aval, "shape", ()):  # equal Python numbers can be one object
                places[id(leaf), shape].append(Port(step, False, index))
    for first, *others in places.values():
        if any(other.step != first.step for other in others):
            yield from ((first, other) for other in others)


def _handed_over(
    programs: Sequence[Program], arguments: Sequence[Arguments], same: Sequence[Link]
) -> Iterator[Link]:
    """Link each result that has the structure and the types of another step's state to it.

    Two networks of one architecture match like that too. They are told apart if either step also
    takes the other's network, as in adversarial training.
    """
    takers = {port: {each.step for each in ports} for ports in _connected(same) for port in ports}
    for giver, giving in enumerate(programs):
        avals = giving.traced.jaxpr.out_avals
        result, _ = giving.traced.results.fill(avals)
        replaced = {output: Port(giver, False, source) for source, output in _state(giving)}
        for taker, taking in enumerate(programs):
            state = {source for source, _ in _state(taking)}
            for leaf, output in (
                () if taker == giver else match_state(arguments[taker], result, avals)
            ):
                port = Port(taker, False, len(taking.traced.refs) + leaf)
                is_another = output in replaced and (
                    giver in takers.get(port, ()) or taker in takers.get(replaced[output], ())
                )
                if port.position in state and not is_another:
                    yield port, Port(giver, True, output)


def _in_trees(program: Program, arguments: Arguments) -> Iterator[int]:
    """The inputs that are not an argument by themselves, such as weights."""
    first = len(program.traced.refs)
    for part in arguments.parts:
        structure: Any = tree_util.tree_structure(part.tree)
        if structure.num_nodes > 1:
            yield from range(first, first + structure.num_leaves)
        first += structure.num_leaves


def _connected(links: Iterable[Link]) -> list[list[Port]]:
    groups: dict[Port, list[Port]] = {}
    for a, b in links:
        ours, theirs = groups.setdefault(a, [a]), groups.setdefault(b, [b])
        if ours is not theirs:
            ours += theirs
            groups |= dict.fromkeys(theirs, ours)
    return sorted(map(sorted, {id(group): group for group in groups.values()}.values()))


def _common_pin(given: Iterable[Sharding]) -> Sharding | None:
    """The most open pin that keeps all of these, or None if there are none or they disagree."""
    pins = list(dict.fromkeys(given))
    if len(pins) <= 1:
        return pins[0] if pins else None
    dims = tuple(
        Dim(max((dim.axes for dim in column), key=len), all(dim.is_open for dim in column))
        for column in zip(*(pin.dims for pin in pins))
    )
    common = Sharding(dims, tuple(dict.fromkeys(flat([pin.replicated for pin in pins]))))
    used = flat(common.tiling)
    is_valid = len(set(used)) == len(used) and all(pin.allows(common.tiling) for pin in pins)
    return common if is_valid else None
