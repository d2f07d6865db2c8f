"""Readers, one for each file format. All of them stream."""
