"""Predicting a job's memory and traffic, without its ranks, its GPUs or its weights."""
