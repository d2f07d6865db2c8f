# SmolLM2-135M: 135M parameters with its own vocabulary of 49,152
layers: 30
hidden: 576
heads: 9
kv_heads: 3
ffn: 1536
