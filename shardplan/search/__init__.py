"""Find the fastest shardings under the user's pins and a memory limit.

The words *factor*, *tiling*, *pin* and *link* are defined in ``shardplan/graph/__init__.py``.

**Variables** (variables.py). Each takes one of a short list of labels (candidates.py). A label of
an operation's variable is a strategy: which mesh axes shard which of its factors. A label of a
value's variable is a tiling. Most operations get no variable, but follow a neighbour's. As in
``shardplan.solver``, ``node`` is the index of a variable, and a labelling x gives each a label.

**Objective** (terms.py lists the terms, reshards.py and model.py price them). Minimise

    compute(x) + communication(x) - overlap * min(compute(x), hideable(x))

The last is the part of the communication that can run beside compute (``cost/overlap.py``). All
are seconds, and sums of unary and pairwise costs. Running an operation is a unary cost of its
variable. Resharding a value is a pairwise cost of the variables at its two ends.

**Constraints.**

    Pins         Labels that break a pin are never offered.                    candidates.py
    Validity     Nor are strategies that cannot run, or that pad too much.     candidates.py
    State        An input and the output that replaces it share a variable.    variables.py
    Tied layers  In a large graph, variables that look alike are merged.       tying.py
    Memory       live_bytes(x, moment) <= budget, at every moment.             rows.py

**Solution.** The objective is the larger of two sums of such costs, and each memory constraint is
another. Any weighted total of these sums is a pairwise MRF for ``shardplan.solver``, and column
generation finds the weights. From the outside in:

    driver.py             searches one mesh in whole axes, then with sub-axes
    fitting.py            simulates each answer, and adds the memory constraints that it breaks
    column_generation.py  moves those constraints into the objective, and solves a series of MRFs

``detours.py`` uses the same model, with few labels, to tidy up after propagation. ``joint.py``
joins the models of several steps that share arrays. ``thresholds.py`` has the sizes of graph at
which the search changes.

**Example.** Take ``x @ w`` for float32 ``x[1024, 256]`` and ``w[256, 256]``, on one axis of four
devices with 1 TFLOP/s and links of 1 GB/s. Pins shard the rows of ``x``, ``w`` and the result. The
product ``ik,kj->ij`` has four labels. With the best labels elsewhere, they cost in microseconds:

    Axis on   Compute   Reshard x         Reshard w        Reshard the result    Total
    nothing   134       786 all-gather    197 all-gather     0                   1117
    i          34         0               197 all-gather     0                    230
    j          34       786 all-gather     49 all-to-all   197 all-to-all        1066
    k          34       197 all-to-all      0              786 reduce-scatter    1017

The search picks ``i``: data parallelism with the weights gathered for use, which is FSDP.
"""
