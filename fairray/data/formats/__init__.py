"""The forms that a table comes in. Each reader returns the wanted columns as text, indexed by row number."""
