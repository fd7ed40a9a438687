"""Count how often shardplan plans and how often XLA compiles."""

import collections
import contextlib
import types
from unittest import mock

import jax

from shardplan.runtime import cache


@contextlib.contextmanager
def counting():
    count = types.SimpleNamespace(plans=0, compilations=collections.Counter())

    def solve(*args, solve=cache.solve_call, **kwargs):
        count.plans += 1
        return solve(*args, **kwargs)

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            count.compilations[fun_name.removeprefix("jit(").removesuffix(")")] += 1

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(cache, "solve_call", solve):
            yield count
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
