"""Rows with labels, for classifiers."""
