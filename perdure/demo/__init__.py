"""What `perdure demo` runs: two versions of a refund agent, their shop, and the story."""
