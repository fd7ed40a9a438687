"""Run a function under ``sp.jit`` and hold it to both oracles."""

import collections

import jax

import shardplan as sp
from shardplan import hlo
from shardplan.hlo import dump
from tests.helpers import on_one_device
from tests.support.forced import QUICK_COMPILE, differences


def totals(found):
    sent = collections.Counter()
    for collective in found:
        sent[collective.kind] += collective.wire_bytes * collective.count
    return sent


def checked(fn, *args, mesh, ins, outs=None, **options):
    """The plan's collectives as (kind, bytes), once the values and the compiled bytes agree."""
    step = sp.jit(fn, mesh=mesh, in_shardings=ins, out_shardings=outs, **options)
    planned = step.plan(*args).collectives
    compiled, text = dump.partitioned_hlo(step.lower(*args), QUICK_COMPILE)
    assert totals(hlo.collectives(text)) == totals(planned)
    expected = on_one_device(fn, *args, axes=mesh)
    assert differences(jax.device_get(compiled(*args)), expected) == []
    return [(collective.kind, collective.wire_bytes) for collective in planned]
