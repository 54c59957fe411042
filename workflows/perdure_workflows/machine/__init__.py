"""The rules of a run, as a machine with no I/O: events go in, and outputs come out.

A history is read by feeding it to these rules again. So a change to what they do with an event is a
change of format, and the rule that it replaces stays for the runs of older formats.
"""
