"""Tables in every form that they come in, read as text and indexed by row number, and their columns."""
