"""What a deploy will do to the runs in flight, and the means to move them.

    judging     tries the real migration on one run, and writes nothing
    checking    judges every open run, and reports by verdict and cause
    findings    what can be told from two graphs alone
    documents   manifests as a file, for a check with no server
    migrating   moves open runs now, in batches
    census      counts runs by version, and says which migrations they still need
    scanning    reads all the open runs of a strategy, a few at a time
    views       the reports

The rules themselves are in `perdure_strategies.migration`.
"""
