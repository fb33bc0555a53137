"""Summaries, tables, plots and pages of stored results."""
