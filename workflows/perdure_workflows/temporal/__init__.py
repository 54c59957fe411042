"""Access to Temporal for clients and workers: connections, codecs, queries, the embedded server."""
