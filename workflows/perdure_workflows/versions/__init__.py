"""Predicts what a deploy will do to open runs, and migrates them."""
