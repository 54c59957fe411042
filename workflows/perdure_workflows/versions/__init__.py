"""What a deploy will do to the runs in flight, and the means to move them."""
