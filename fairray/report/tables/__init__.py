"""Results laid out once, as tables that the terminal, HTML, Word, LaTeX and CSV each render."""
