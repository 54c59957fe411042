"""The rules of a run, as a state machine with no I/O: events go in, and outputs come out.

A history is read by replaying it through these rules. So any change to how they handle an event
needs a new format, and the old rule must stay for the runs of older formats.
"""
