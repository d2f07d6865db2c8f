# BERT-large: 303M parameters outside the embeddings
layers: 24
hidden: 1024
heads: 16
dropout: 0.1
