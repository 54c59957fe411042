"""What `perdure demo` runs: two versions of a refund agent, their shop, and the story."""

CURRENT_MODEL = "gpt-6.1-terra"
"""The model of the examples and the manual. It changes between releases, so name your own."""
