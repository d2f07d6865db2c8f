# BERT-base: 86M parameters outside the embeddings
layers: 12
hidden: 768
heads: 12
dropout: 0.1
