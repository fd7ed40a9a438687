"""The graph as propagation sees it: slots that hold shardings, and nodes that join them.

A node is one stage of an operation (see ``rules/stages.py``; most operations have one). Nodes are
numbered in program order. To scale to 100,000 equations, there is no object for a node: all is
flat lists of integers, built with NumPy from a table with one row for each tensor of each node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardplan.graph.ir import Graph, Op
from shardplan.propagate.constraints import apply_constraints, tie
from shardplan.rules import Rules
from shardplan.rules.rule import OpClass, Rule
from shardplan.rules.signature import INPUT, LINK, OUTPUT, OpSignature
from shardplan.rules.stages import Position, Stages


class Ragged(NamedTuple):
    """Lists of integers, end to end. List ``i`` is ``items[starts[i] : starts[i + 1]]``."""

    items: list[int]
    starts: list[int]

    def at(self, index: int) -> list[int]:
        return self.items[self.starts[index] : self.starts[index + 1]]


class NodeGraph:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.pins = {
            op.outs[0]: op.signature.pin for op in graph.ops if op.signature.pin is not None
        }
        slot, original = tie(graph, self.pins)
        redirected = apply_constraints(graph, self.pins, slot, original)
        nodes = _NodeList(graph, rules, original, redirected)
        self.slot_of_value = slot
        self.ranks = nodes.ranks
        """The rank of the array in each slot."""
        self.outputs = [(rule, [slot[v] for v in values]) for rule, values in nodes.outputs]
        """The rule and slots of each result of the main function. These are not on the worklist."""

        # By node.
        distinct_rules = list(nodes.rule_ids)
        rule_id = np.array(nodes.rule_id, int)
        num_tensors = np.array([len(rule.tensors) for rule in distinct_rules], int)[rule_id]
        num_operands = np.array([len(rule.operands) for rule in distinct_rules], int)[rule_id]
        is_edge = np.array([rule.op_class is OpClass.EDGE for rule in distinct_rules], bool)
        starts = np.concatenate([[0], num_tensors.cumsum()])

        # By row of the table. A temporary has no alias, and a slot to itself.
        temporaries = range(len(slot), len(self.ranks))
        values = np.array([*original, *temporaries], int)[nodes.values]
        slots = np.array([*slot, *temporaries], int)[values]
        node = np.repeat(np.arange(len(rule_id)), num_tensors)
        is_read = np.arange(len(values)) < (starts[:-1] + num_operands)[node]
        self.slots = Ragged(slots.tolist(), starts.tolist())
        """For each node, the slots of its operands and then of its results."""

        uses = np.bincount(values[is_read], minlength=len(self.ranks))
        np.add.at(uses, [original[value] for value in nodes.extra_uses], 1)
        is_shared = (uses > 1) & (np.array(self.ranks) > 0)
        has_shared_operand = np.zeros(len(rule_id), bool)
        has_shared_operand[node[is_read & is_shared[values]]] = True
        has_shared_operand &= ~is_edge[rule_id]
        self.kinds, self.kind_of_node = _kinds(distinct_rules, rule_id, has_shared_operand)

        is_delayed = is_read & np.isin(node, nodes.entering_calls)
        eager = ~is_delayed
        self.neighbours = _push_order(slots[eager], node[eager], is_read[eager], len(self.ranks))
        """For each slot, the nodes to put on the worklist when it changes."""
        self.delayed_readers: dict[int, list[int]] = {}
        """For some slots, the nodes that take it into a call. A change only marks them stale."""
        for read, reader in zip(slots[is_delayed].tolist(), node[is_delayed].tolist()):
            self.delayed_readers.setdefault(read, []).append(reader)


def _kinds(
    rules: list[Rule], rule_id: np.ndarray, has_shared_operand: np.ndarray
) -> tuple[list[tuple[Rule, bool]], np.ndarray]:
    """The pairs (rule, whether an operand has other uses), and each node's index among them.

    That pair is all that a node's flows depend on, so each round works them out once for a kind.
    """
    shared_ids, index = np.unique(rule_id[has_shared_operand], return_inverse=True)
    kinds = [(rule, False) for rule in rules] + [(rules[i], True) for i in shared_ids]
    kind_of_node = rule_id.copy()
    kind_of_node[has_shared_operand] = len(rules) + index
    return kinds, kind_of_node


def _push_order(slots: np.ndarray, node: np.ndarray, is_read: np.ndarray, num_slots: int) -> Ragged:
    """For each slot, the nodes that touch it, in the order to push them on the solver's stack.

    That is its writers in program order, then its readers in reverse. If node 2 writes a slot that
    nodes 5 and 7 read, its list is [2, 7, 5], which pops as 5, 7, 2: a change goes forward to the
    readers, earliest first, before it goes back to the writer. Where pins conflict, this order
    decides which one arrives first, and it is chosen to agree with Shardy.
    """
    readers_reversed = np.where(is_read, -node, node)
    order = np.lexsort((readers_reversed, is_read, slots))  # the last key is the primary one
    starts = np.searchsorted(slots[order], np.arange(num_slots + 1))
    return Ragged(node[order].tolist(), starts.tolist())


class _NodeList:
    """Expands operations into nodes. Their temporaries are numbered after the graph's values."""

    def __init__(
        self, graph: Graph, rules: Rules, original: list[int], redirected: dict[Op, list[int]]
    ) -> None:
        self.ranks = [len(tensor.shape) for tensor in graph.tensors]
        self.rule_ids: dict[Rule, int] = {}
        self.rule_id: list[int] = []
        """For each node, the id of its rule."""
        self.values: list[int] = []
        """The operands and results of every node, end to end."""
        self.outputs: list[tuple[Rule, list[int]]] = []
        self.extra_uses: list[int] = []
        """Uses with no node: the main function returns the value, or a loop passes it on as is."""
        self.entering_calls: list[int] = []
        self._rules, self._original = rules, original
        self._stages: dict[OpSignature, Stages] = {}
        self._after_loop: dict[int, list[tuple[Position, Rule, list[int]]]] = {}
        """By the id of a loop's equation, the nodes to add once its body is done."""
        self._single_stage: dict[OpSignature, int] = {}
        """The rule id of each signature that is known to need just one node."""
        single_stage, rule_id, values = self._single_stage, self.rule_id, self.values
        for op in graph.ops:
            known = single_stage.get(op.signature)
            if known is None or op in redirected:
                self._add_operation(op, redirected.get(op, op.ins) + op.outs)
            else:  # _add_node, inlined for the common case
                rule_id.append(known)
                values += op.ins
                values += op.outs

    def _add_node(self, rule: Rule, values: Sequence[int]) -> None:
        self.rule_id.append(self.rule_ids.setdefault(rule, len(self.rule_ids)))
        self.values += values

    def _add_operation(self, op: Op, values: list[int]) -> None:
        signature = op.signature
        if op.control is not None:  # it comes after its links and bodies in graph.ops
            postponed = self._after_loop.pop(id(op.eqn), [])
            for _, rule, node_values in sorted(postponed, key=lambda entry: entry[0]):
                self._add_node(rule, node_values)
        elif signature.name == OUTPUT:
            self.outputs.append((self._rules[signature], values))
            self.extra_uses.append(values[0])
        elif signature.name == LINK:
            role = signature.params["role"]
            if role == "invariant":
                self.extra_uses += op.outs
            if role != "inline" or self._original[values[0]] != self._original[values[1]]:
                self._add_stages(op, values)
        elif signature.name != INPUT:
            stages = self._add_stages(op, values)
            if stages.is_single:
                self._single_stage[signature] = self.rule_id[-1]

    def _add_stages(self, op: Op, values: list[int]) -> Stages:
        stages = self._stages.get(op.signature)
        if stages is None:
            stages = self._stages[op.signature] = Stages(op.signature, self._rules[op.signature])
        values += range(len(self.ranks), len(self.ranks) + len(stages.temporary_ranks))
        self.ranks += stages.temporary_ranks
        for rule, tensors, position in stages.steps:
            node_values = [values[tensor] for tensor in tensors]
            if position >= Position.AFTER_BODY:
                self._after_loop.setdefault(id(op.eqn), []).append((position, rule, node_values))
                continue
            if position is Position.ENTERS_CALL:
                self.entering_calls.append(len(self.rule_id))
            self._add_node(rule, node_values)
        return stages
