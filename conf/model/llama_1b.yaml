# Llama 3.2 1B: 1.24B parameters with its own vocabulary of 128,256
layers: 16
hidden: 2048
heads: 32
kv_heads: 8
ffn: 8192
