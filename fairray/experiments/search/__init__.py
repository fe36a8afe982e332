"""What a search tries, how it ranks trials, and what it writes."""
