"""The HTTP API, the console and A2A: a stateless layer on the client. It needs the extra `api`."""
