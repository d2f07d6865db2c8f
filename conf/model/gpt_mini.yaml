# A small GPT: 11M parameters outside the embeddings
layers: 6
hidden: 384
heads: 6
dropout: 0.0
