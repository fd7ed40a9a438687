import itertools

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

from shardplan.solver import branching, messages
from shardplan.solver.elimination import Reduced, eliminate, elimination_order, label_limits
from shardplan.solver.mrf import PairwiseMRF


def random_mrf(seed, nodes, labels, density):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, labels + 1, nodes)
    pairs = [p for p in itertools.combinations(range(nodes), 2) if rng.random() < density]
    # Like a reshard, a pair is free when its ends agree.
    tables = {(u, v): rng.random((sizes[u], sizes[v])) for u, v in pairs}
    tables = {pair: table * (1 - np.eye(*table.shape)) for pair, table in tables.items()}
    return PairwiseMRF([3 * rng.random(size) for size in sizes], tables)


def by_brute_force(mrf):
    return min(map(mrf.cost, itertools.product(*(range(len(c)) for c in mrf.unary))))


def by_highs(mrf, integral):
    """The optimum of the whole integer program, or of its linear relaxation."""
    tables = [*mrf.unary, *mrf.pairwise.values()]
    columns = np.split(np.arange(sum(t.size for t in tables)), np.cumsum([t.size for t in tables]))
    rows = [(dict.fromkeys(own, 1), 1) for own in columns[: len(mrf.unary)]]
    for (pair, table), own in zip(mrf.pairwise.items(), columns[len(mrf.unary) :]):
        for node, grid in zip(pair, (own.reshape(table.shape), own.reshape(table.shape).T)):
            rows += [(dict.fromkeys(r, 1) | {c: -1}, 0) for r, c in zip(grid, columns[node])]
    costs = np.concatenate([table.ravel() for table in tables])
    matrix, totals = np.zeros((len(rows), len(costs))), [total for _, total in rows]
    for line, (entries, _) in zip(matrix, rows):
        line[list(entries)] = list(entries.values())
    return milp(
        costs, integrality=integral, constraints=LinearConstraint(matrix, totals, totals)
    ).fun


@pytest.mark.parametrize("seed", range(20))
def test_elimination_and_reduction_are_exact(seed):
    mrf = random_mrf(seed, nodes=7, labels=4, density=0.2 + seed / 25)
    best = by_brute_force(mrf)
    assert mrf.cost(eliminate(mrf, elimination_order(mrf))) == pytest.approx(best)
    reduced = Reduced(mrf)
    assert by_brute_force(reduced.core) + reduced.constant == pytest.approx(best)
    labels, bound = messages.minimise(mrf)
    assert mrf.cost(labels) == pytest.approx(best) == bound


@pytest.mark.parametrize("seed", range(5))
def test_message_passing_nears_the_relaxed_bound_and_the_optimum(seed):
    mrf = random_mrf(seed, nodes=36, labels=9, density=0.2)
    core = Reduced(mrf).core
    sizes = [len(costs) for costs in core.unary]
    assert label_limits(sizes, elimination_order(core), 2_000_000) != sizes, (
        "too easy to need messages"
    )
    labels, bound = messages.minimise(mrf)
    relaxed, best = by_highs(mrf, 0), by_highs(mrf, 1)
    assert 0.98 * relaxed <= bound <= relaxed + 1e-9
    assert best - 1e-2 <= mrf.cost(labels) <= 1.01 * best


def test_a_start_is_never_made_worse(monkeypatch):
    mrf = random_mrf(0, nodes=36, labels=9, density=0.2)
    start = messages.minimise(mrf).labels
    monkeypatch.setattr(messages, "_SWEEPS", (1,))
    monkeypatch.setattr(messages, "_RESTRICTED_CELLS", 2)
    assert mrf.cost(messages.minimise(mrf).labels) > mrf.cost(start)
    assert mrf.cost(messages.minimise(mrf, start).labels) <= mrf.cost(start)


def knapsack(seed, items):
    """The cheapest items that cover three demands, each of half of what all the items offer."""
    rng = np.random.default_rng(seed)
    offers = rng.random((3, items))
    costs = offers.sum(0) + rng.random(items) / 4
    return branching.IntegerProgram(costs, items, sparse.csr_array(-offers), -offers.sum(1) / 2)


@pytest.mark.parametrize("seed", range(4))
def test_branch_and_bound_equals_brute_force(seed):
    program = knapsack(seed, 7)
    points = np.array(list(itertools.product((0, 1), repeat=7)))
    feasible = points[(points @ program.inequalities.T <= program.limits).all(1)]
    best = (feasible @ program.costs).min()
    found = branching.branch_and_bound(program, 10**6)
    assert program.costs @ found == pytest.approx(best, rel=1e-3)
    assert found.round().tolist() in feasible.tolist()
    assert branching.branch_and_bound(program, 10**6, cutoff=best) is None


def test_branch_and_bound_stops_after_its_iterations_with_a_feasible_solution(monkeypatch):
    spent, linprog = [], branching.linprog

    def counted(*args, **options):
        result = linprog(*args, **options)
        spent.append(result.nit)
        return result

    monkeypatch.setattr(branching, "linprog", counted)
    program = knapsack(0, 60)
    found = branching.branch_and_bound(program, 8000)
    assert len(spent) <= 80
    assert sum(spent) <= 8000
    assert (program.inequalities @ found.round() <= program.limits).all()
