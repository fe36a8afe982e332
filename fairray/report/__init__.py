"""What readers get: report.html on a run, a comparison or a search, a model's card, and CSV."""
