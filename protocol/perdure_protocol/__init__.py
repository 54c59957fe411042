"""All that is stored or sent."""
