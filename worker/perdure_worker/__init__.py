"""The process: connection, codec, plugin, embedded server and telemetry."""
