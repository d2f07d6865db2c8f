# BERT-mini: 3M parameters outside the embeddings
layers: 4
hidden: 256
heads: 4
dropout: 0.1
