"""Comparing arms: intervals, verdicts, tables and the HTML report."""
