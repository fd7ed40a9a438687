"""Regenerate the tables in docs/internals/rules.md: ``python -m tests.rules.rule_table``."""

import pathlib

import jax
from jax import lax

from shardplan.graph.build import build_graph
from shardplan.rules import rule_for
from shardplan.rules import signature as ir
from shardplan.rules.opaque import REASONS
from shardplan.rules.registry import RULES
from tests.helpers import shaped

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "internals" / "rules.md"
MARKER = "<!-- Generated from here on by `python -m tests.rules.rule_table`. -->\n"
EXAMPLES = {
    "x + y": [(8, 4), (1, 4)],
    "x @ y": [(8, 16), (16, 4)],
    "x.sum(0)": [(8, 4)],
    "x.reshape(2, 16)": [(8, 4)],
    "x[2:]": [(8, 4)],
    "lax.rev(x, [0])": [(8, 4)],
    "lax.sort(x)": [(8, 4)],
    "lax.conv(x, y, [1], 'SAME')": [(8, 4, 32), (6, 4, 3)],
}


def example(code, shapes):
    fn = eval(f"lambda {', '.join('xy'[: len(shapes)])}: {code}", {"lax": lax})
    jaxpr = jax.make_jaxpr(fn)(*(shaped(*shape) for shape in shapes))
    signature = build_graph(jaxpr, (), [None] * len(shapes), [None]).main.ops[-2].signature
    return f"`{code}`", f"`{rule_for(signature).blocking_reversed()}`"


def table(title, header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, ("---", "---"), *rows)]
    return f"\n## {title}\n\n" + "\n".join(lines) + "\n"


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def generated():
    families = {}
    for name in RULES.keys() - {ir.INPUT, ir.OUTPUT, ir.CONSTANT, ir.EDGE, ir.LINK}:
        families.setdefault(RULES[name], []).append(name)
    makers = sorted(families, key=lambda maker: (maker.__module__, maker.__name__))
    rules = [(listed(families[maker]), maker.__doc__.replace("``", "`")) for maker in makers]
    reasons = [(listed(names), reason) for reason, names in REASONS.items()]
    return (
        table(
            "Examples of built-in rules", ("Call", "Rule"), [example(*e) for e in EXAMPLES.items()]
        )
        + table("Primitives with a rule", ("Primitives", "Rule"), rules)
        + table("Primitives without one", ("Primitives", "Reason"), reasons)
    )


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + generated()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
