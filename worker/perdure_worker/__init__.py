"""The worker process: its activity, heartbeats, plugin, probes and telemetry."""
