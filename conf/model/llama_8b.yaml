# Llama 3 8B: 8.03B parameters with its own vocabulary of 128,256
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
ffn: 14336
