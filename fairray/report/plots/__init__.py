"""The plots in the reports."""
