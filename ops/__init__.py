"""Flat layouts, fused optimizers, and their kernels. Needs only torch and Triton."""
