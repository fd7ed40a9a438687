"""The worked examples in the manual run, and what the manual shows of them is true."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.rules import custom

ROOT = Path(__file__).parents[2]


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["start/planning.md", "reference/kernels.md", "internals/propagation.md"]
)
def test_the_examples_hold(page, monkeypatch):
    monkeypatch.setattr(custom, "_USER_RULES", {})
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(compile(code, page, "exec"), {})


def test_the_fragments_on_execution_hold():
    fragments = [code for code in blocks("internals/execution.md", "python") if "assert" in code]
    assert fragments
    for code in fragments:
        exec(compile(code, "execution.md", "exec"), {"jax": jax, "jnp": jnp, "P": P, "sp": sp})


def test_the_walkthrough_prints_what_it_shows(capsys):
    page, scope = "internals/walkthrough.md", {}
    stages = list(zip(blocks(page, "python"), blocks(page, "text"), strict=True))
    assert stages
    for code, shown in stages:
        exec(compile(code, page, "exec"), scope)
        assert capsys.readouterr().out == shown


def test_the_quoted_rule_is_the_real_one():
    (quoted,) = blocks("internals/rules.md", "python")
    assert quoted in (ROOT / "shardplan/rules/reductions.py").read_text(encoding="utf-8")


def test_the_audit_of_an_existing_program_prints_what_it_shows(capsys):
    page, scope = "guides/existing-programs.md", {}
    for code in blocks(page, "python")[:2]:
        exec(compile(code, "train.py", "exec"), scope)
    printed, shown = capsys.readouterr().out, blocks(page, "text")[0]
    # Times move with the cost model; the compiler's traffic does not.
    for pattern in (r"^train under .*", r"\(\S+ MiB sent\)", r"jax.jit sends \S+ MiB"):
        assert re.search(pattern, printed)[0] == re.search(pattern, shown)[0]
