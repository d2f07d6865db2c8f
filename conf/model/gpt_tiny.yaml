# A tiny GPT: 0.8M parameters outside the embeddings
layers: 4
hidden: 128
heads: 4
dropout: 0.0
