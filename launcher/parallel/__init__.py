"""Context, tensor and expert parallelism: splitting a model among ranks, and what they exchange in its layers.

Each rank of a pipeline stage works on tokens of its own. So a tensor's gradient is always the sum over the ranks that
hold the same part of it, and the engine needs to know nothing else.
"""
