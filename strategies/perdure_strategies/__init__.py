"""What a user defines: graphs, states, agents and migrations. It does no I/O."""
