"""Moves a run from the graph in its manifest to a newer one, or says why it cannot.

    move        the entry point: the tree of frames, rebuilt on the new graph
    chain       what the declared migrations say: new names, converted state, rulings
    lines       the unit of a migration: the frames that share one position
    landing     where a line comes to stand, and with which states
    rulings     which nodes it would miss, or repeat, there
    consent     which requests and yeses still hold
    blocks      half-finished maps and parallel blocks

A worker and `perdure check` run that same code. It calls users' pure functions and no node.
The rest needs no run, only the two graphs:

    forecast    what would become of a run at each position of the old graph
    fields      how two schemas of a state differ
    changes     how two graphs differ, and which nodes were likely renamed
    draft       a migration to start from
"""
