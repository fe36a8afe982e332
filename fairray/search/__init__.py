"""What a search tries, how it judges trials, and what it writes. Knows nothing of Ray."""
