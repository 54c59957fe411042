"""The rules of a run, as a machine with no I/O: events go in, and outputs come out.

    core        the one entry point
    run         what the machine remembers
    events      what goes in and comes out
    commands    what people can send
    judging     how a command changes the run
    recording   how a worker's answer changes the run
    setbacks    the same, for a try that came to nothing
    chores      the same, for work on the run as a whole
    dispatch    what to do next
    walk        the same, among the nodes
    scheduling  how a task becomes a job
    approvals   the life of a request
    grants      what a yes is good for
    turn        the small moves that all of these share
    standing    the status that follows from a run
    sizes       how large a job counts as
    format1     the rules of format 1, where they differ

A history is read by feeding it to these rules again. So any change to what they do with a given
event is a change of format, and the rule that it replaces moves to the old format's module.
"""
