"""Every size of program at which the search of one problem changes, with its reason.

A small program gets a finer model and more searching, which a large one could not afford.
``docs/reference/figures.md`` compares the search with brute force both with and without these.
"""

# The model. These count operations, and depend on the number of mesh axes.

MOST_OPS_ALL_DECIDING = {1: 400, 2: 150, 3: 60}
"""Each operation has its own variable, so a reshard can go between any two. Without that, small
programs were predicted up to 5% slower."""
MOST_OPS_THOROUGH = {1: 400, 2: 60}
"""All orders of axes and more padding are tried, and reshards are priced at their exact sizes.
Without that, a small program under a tight limit was predicted 38% slower."""
FEWEST_TIED_VARIABLES = 600
"""Tying can rule out the best plan, and a graph with fewer variables is quick to solve without."""

# The search.

MOST_OPS_LOCAL_SEARCH, LOCAL_SEARCH_WORK = 40, 4000
"""Memory rows are least exact on a small graph, so each move is simulated, until the moves times
the operations reach the second number. Without that, plans were predicted up to 39% slower."""
MOST_OPS_WITH_SUB_AXES = 20_000
"""Each size of sub-axis needs another model of the whole graph."""
LEAST_PEAK_WITH_PREFERENCES = 64 * 2**20
"""In bytes. Below it memory costs nothing, so the fastest plan is left as it is."""

# Removing detours after propagation.

MOST_OPS_ALWAYS_CHECKED = 1000
"""Each operation has its own variable, and any traffic is examined. A larger graph is examined
only where shardings conflict, since that takes longer than propagation itself."""
OPS_WITH_NEW_TILINGS = range(50, 400)
"""Where shardings conflict, values may also take tilings that nothing uses yet. Without that, a
third of such functions sent over 5% more, and some more than under ``jax.jit``. A larger graph
would take too long, and in a smaller one the reader expects each reshard where the code has it."""

LEAST_BUDGET_FOR_HIGHS = 2**30
"""In bytes. From here on, HiGHS's own integer solver fits a plan to the memory limit. Without it a
405B step on slow links is planned 17% slower, but it would spend many seconds on a toy step."""
