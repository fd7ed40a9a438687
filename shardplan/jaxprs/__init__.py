"""The helpers that every pass over a jaxpr shares. None of them knows about shardings or costs.

calls.py      names the primitives that have bodies, and gets and sets those bodies
walk.py       visits the equations at every depth
inline.py     replaces calls by their equations, and puts equations back into calls
rebuild.py    renames variables, replaces equations and drops dead ones
backward.py   tells the backward pass from the forward pass
source.py     finds the user's line behind an equation
"""
