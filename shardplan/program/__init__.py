"""A traced call with its options and pins, from which a planning problem is made for any mesh."""

from shardplan.program.ports import BoundaryPin, FixedPin
from shardplan.program.traced import Program

__all__ = ["BoundaryPin", "FixedPin", "Program"]
