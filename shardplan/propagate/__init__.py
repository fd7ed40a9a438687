"""Sharding propagation, modelled on Shardy: from the user's pins to a sharding for every value.

It reads only factor rules, never primitives, and uses no cost model. Its words are defined in
``shardplan/graph/__init__.py``. In the order they run:

- ``constraints`` merges values that must share a sharding, and applies sharding constraints.
- ``nodes`` flattens the graph into the integer arrays that the worklist runs on.
- ``solver`` runs the worklist to a fixed point. Start reading here.
- ``priorities`` tells the solver which pins and which operations are active in each round.
- ``factors`` is what the solver does at one operation, including conflict resolution.
"""

from shardplan.propagate.solver import propagate

__all__ = ["propagate"]
