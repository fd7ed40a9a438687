"""The memory that threefry takes on the CPU, where JAX lowers its rounds to a loop.

One hash turns two 32-bit words into two others. The loop carries an array for each word, and needs
up to two more to compute their next values. Where each hash has a key of its own, it also carries
the three words of the key schedule, and a fourth to rotate them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from shardplan import compat
from shardplan.algorithms import Strategy

_TWO_WORDS = 8
_KEY_SCHEDULE = 16


class ThreefryLoop(NamedTuple):
    state: int
    """The bytes that the loop leaves, from which its readers take the result."""
    scratch: int
    """The bytes that it needs besides, only while it runs."""


def threefry_loop(strategy: Strategy) -> ThreefryLoop | None:
    """The loop that an operation runs on one device, or None if it does not hash with threefry."""
    signature = strategy.signature
    if signature.name not in ("threefry2x32", "random_bits", "random_split", "random_fold_in"):
        return None
    key, hashes = signature.operands[0], math.prod(strategy.local(len(signature.operands)))
    keys = math.prod(strategy.local(0))
    if signature.name == "random_bits":
        if not compat.is_threefry_key(key):
            return None
        if not compat.threefry_is_partitionable():  # then all 64 bits of a hash are used
            hashes = math.ceil(hashes * signature.params["bit_width"] / 64)
    elif signature.name != "threefry2x32":
        if not compat.derives_with_threefry(key):
            return None
        hashes *= key.itemsize // _TWO_WORDS
        if signature.name == "random_fold_in":
            keys = hashes
    return ThreefryLoop(_TWO_WORDS * hashes, _TWO_WORDS * hashes + _KEY_SCHEDULE * keys)
