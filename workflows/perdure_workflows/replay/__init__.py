"""Runs new code over what runs have recorded, and rebuilds their requests to models."""
