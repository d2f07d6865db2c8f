"""Corpora of plain text."""
