# A tiny Llama: 0.8M parameters outside the embeddings
layers: 4
hidden: 128
heads: 4
kv_heads: 2
ffn: 384
