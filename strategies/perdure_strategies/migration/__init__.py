"""Moves a run from the graph in its manifest to a newer one, or says why it cannot.

    chain     what the declared migrations say: new names, converted state, rulings
    rulings   which nodes a run would miss, or repeat, at its new position
    move      the tree of frames, rebuilt on the new graph

A worker and `perdure check` run this same code. It calls users' pure functions and no node.
"""
