"""Recall, the comparison of methods, and the report."""
