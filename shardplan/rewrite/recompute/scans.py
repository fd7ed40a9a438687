"""Recomputation for scanned layers, which changes the stacks that join two scans.

``jax.grad`` of a scan gives a forward scan that stacks residuals, and a reversed one that reads
them. With only the carry ``x`` saved::

    scan x, w:   h = x @ w; a = tanh(h)       ->   scan x, w:   h = x @ w; a = tanh(h)
      carry a; stack x, a                            carry a; stack x
    reversed scan g, x, a, w:                      reversed scan g, x, w:
                                                     h = x @ w; a = tanh(h)
      d = g * (1 - a * a); ...                       d = g * (1 - a * a); ...

The compiler cannot merge work across the two loops, so no barrier is needed. New stacks are added
here, and those that nothing reads any more are left to dead-code elimination.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardplan import compat
from shardplan.compat import Eqn, Var
from shardplan.jaxprs.inline import inlined
from shardplan.jaxprs.rebuild import Atom, rebuilt, renamed, variables
from shardplan.rewrite.recompute.layers import Layer, Residuals
from shardplan.rewrite.recompute.numbering import Known, Numbers


def paired_scans(eqns: Sequence[Eqn]) -> Iterator[tuple[int, int]]:
    """The places of each scan, and of the first that runs back over its stacks."""
    unpaired: dict[Var, int] = {}
    for place, eqn in enumerate(eqns):
        if eqn.primitive.name != "scan" or eqn.params["jaxpr"].constvars:
            continue
        consts, carried = compat.scan_counts(eqn.params)
        writers = [unpaired[v] for v in variables(eqn.invars[consts + carried :]) if v in unpaired]
        opposed = [k for k in writers if eqns[k].params["reverse"] != eqn.params["reverse"]]
        if opposed:
            yield max(opposed), place
            unpaired = {var: k for var, k in unpaired.items() if k != max(opposed)}
        else:
            unpaired |= dict.fromkeys(eqn.outvars[carried:], place)


class ScannedLayer:
    def __init__(self, forward: Eqn, backward: Eqn, numbers: Numbers | None) -> None:
        """With ``numbers``, which know the code around the scans, checkpoints are undone."""
        self._forward, self._backward = forward, backward
        self._first, self._second = (
            inlined(scan.params["jaxpr"], checkpoints=numbers is not None)
            for scan in (forward, backward)
        )
        self._consts, self._carried = compat.scan_counts(forward.params)
        originals = self._shared_inputs()
        eqns = self._second.eqns
        if numbers is not None:
            eqns = self._without_copies(numbers, originals)
        read = [atom for eqn in eqns for atom in eqn.invars] + list(self._second.outvars)
        self.layer = Layer(
            self._first.eqns,
            inputs=self._first.invars[self._consts : self._consts + self._carried],
            wanted=[originals[var] for var in variables(read) if var in originals],
            trips=forward.params["length"],
        )
        twins = {new: self.layer.twin.get(old) for new, old in originals.items()}
        self._backward_eqns = [eqn.replace(renamed(eqn.invars, twins)) for eqn in eqns]
        self._backward_results = renamed(self._second.outvars, twins)

    def _shared_inputs(self) -> dict[Var, Var]:
        """For each input of the backward body that is a value of the forward body, that value."""
        forward, first, start = self._forward, self._first, self._consts + self._carried
        fixed = _by_variable(forward.invars[: self._consts], first.invars)
        rows = _by_variable(forward.invars[start:], first.invars[start:])
        rows |= _by_variable(forward.outvars[self._carried :], first.outvars[self._carried :])
        consts, carried = compat.scan_counts(self._backward.params)
        shared = {}
        for place, (outer, inner) in enumerate(zip(self._backward.invars, self._second.invars)):
            known = fixed if place < consts else rows if place >= consts + carried else {}
            if variables([outer]) and outer in known:
                shared[inner] = known[outer]
        return shared

    def _without_copies(self, numbers: Numbers, originals: dict[Var, Var]) -> list[Eqn]:
        """Drop the backward equations that recompute, and add their results to ``originals``."""
        for scan, body in ((self._forward, self._first), (self._backward, self._second)):
            # JAX hoists some work out of the forward scan that a checkpoint does inside.
            consts, _ = compat.scan_counts(scan.params)
            for outer, inner in zip(scan.invars[:consts], body.invars):
                numbers[inner] = numbers[outer]
        numbers.learn(self._first.eqns)
        for new, old in originals.items():
            numbers[new] = numbers[old]
        numbers.learn(self._second.eqns)
        known, own = Known(numbers), []
        known.add(self._first.invars[self._consts :])
        known.add(var for eqn in self._first.eqns for var in eqn.outvars)
        for eqn in self._second.eqns:
            found = known.originals(eqn)
            originals |= found
            if not found:
                own.append(eqn)
        return own

    def rewritten(self, choice: Residuals) -> tuple[Eqn, Eqn]:
        layer, forward, backward = self.layer, self._forward, self._backward
        given, saved, offloaded, recomputed = layer.restoration(choice)

        sends = [layer.to_host(var) for var in offloaded]
        written = saved + [send.outvars[0] for send in sends]
        stacks = [compat.stack_of(var, layer.trips) for var in written]
        results, eqns = [*self._first.outvars, *written], [*self._first.eqns, *sends]
        first = rebuilt(self._first, self._first.invars, results, eqns)
        outvars = [*forward.outvars, *stacks]
        forward_scan = compat.scan_eqn(forward, first, self._consts, forward.invars, outvars)

        outer = dict(zip(self._first.invars, forward.invars))
        invariant = set(self._first.invars[: self._consts])
        fixed, rows = [v for v in given if v in invariant], [v for v in given if v not in invariant]
        on_host = [Var(send.outvars[0].aval) for send in sends]
        second = rebuilt(
            self._second,
            [
                *renamed(fixed, layer.twin),
                *self._second.invars,
                *renamed(rows + saved, layer.twin),
                *on_host,
            ],
            self._backward_results,
            [*map(layer.from_host, offloaded, on_host), *recomputed, *self._backward_eqns],
        )
        operands = [*renamed(fixed, outer), *backward.invars, *renamed(rows, outer), *stacks]
        consts = len(fixed) + compat.scan_counts(backward.params)[0]
        return forward_scan, compat.scan_eqn(backward, second, consts, operands, backward.outvars)


def _by_variable(outer: Sequence[Atom], inner: Sequence[Atom]) -> dict[Var, Var]:
    return {a: b for a, b in zip(outer, inner) if len(variables([a, b])) == 2}
