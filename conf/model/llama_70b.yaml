# Llama 3 70B: 70.6B parameters with its own vocabulary of 128,256
layers: 80
hidden: 8192
heads: 64
kv_heads: 8
ffn: 28672
