"""What a client does to runs: start, read, command, copy, list and erase. No worker is needed."""
