"""Triton kernels and the code that launches them. Importing a module here imports Triton."""
