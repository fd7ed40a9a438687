"""Minimise a sum of costs over discrete variables. It knows nothing of JAX or shardings.

Each variable takes one of a few labels, numbered from 0. A unary cost depends on the label of one
variable, and a pairwise cost on those of two. Variables are the nodes of the graph whose edges are
the pairwise costs, so the code calls a variable's index ``node``.

    mrf.py           the problem: a pairwise Markov random field (MRF)
    table.py         quantities of the same form, to be weighted and added into an MRF
    elimination.py   exact minimisation, where the graph is sparse enough
    messages.py      ``minimise``, for any MRF: good labels and a lower bound
    integer.py       an integer program, for minimising under constraints
    branching.py     branch and bound for any integer program, within a count of iterations
    highs.py         HiGHS's integer solver, for programs of a few hundred unknowns
    local_search.py  improving labels under an objective that is a black box
"""
