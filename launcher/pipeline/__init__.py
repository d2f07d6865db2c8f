"""Splitting a model across ranks, and running micro-batches through its stages."""
