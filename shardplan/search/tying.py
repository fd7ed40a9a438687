"""Give the equal layers of an unrolled model one set of variables."""

from __future__ import annotations

from collections.abc import Hashable

from shardplan.search import thresholds
from shardplan.search.terms import Terms

_ROUNDS = 4


def tied_classes(terms: Terms) -> list[int]:
    """For each variable, the number of its class. All variables of a class get one label.

    This is colour refinement. A variable's first colour is its domain and its unary terms. Each
    round adds the set of its pairwise terms, with the colours at their other ends. It stops early
    on purpose: run to the end, it would tell all layers apart by their distance from the first.
    Tying only restricts the search, so a wrong tie can cost time but never correctness.
    """
    domains = terms.variables.domains
    if len(domains) < thresholds.FEWEST_TIED_VARIABLES:
        return list(range(len(domains)))
    ids: dict[Hashable, int] = {}

    def intern(key: Hashable) -> int:
        return ids.setdefault(key, len(ids))

    features = [[intern(domain)] for domain in domains]
    for (node, term), weight in terms.unary.items():
        features[node].append(intern((term, weight)))
    edges: list[list[tuple[int, int]]] = [[] for _ in domains]
    for (u, v, reshard), weight in terms.pairwise.items():
        edges[u].append((intern((reshard, weight, "to")), v))
        edges[v].append((intern((reshard, weight, "from")), u))

    colours = [intern(tuple(sorted(own))) for own in features]
    for _ in range(_ROUNDS):
        refined = []
        for node, colour in enumerate(colours):
            surroundings = frozenset([(edge, colours[other]) for edge, other in edges[node]])
            refined.append(intern((colour, surroundings)))
        colours = refined
    classes: dict[int, int] = {}
    return [classes.setdefault(colour, len(classes)) for colour in colours]
