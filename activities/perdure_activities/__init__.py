"""All that touches the world: nodes, effects, models, tools and the store."""
