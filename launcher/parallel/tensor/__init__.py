"""Tensor parallelism with sequence parallelism, as in Megatron-LM (Shoeybi et al., 2019; Korthikanti et al., 2022).

Layers stay plain `nn.Linear` and `nn.Embedding` modules of their local shape, and hooks make the exchanges.
"""
