# BERT-tiny: 0.4M parameters outside the embeddings
layers: 2
hidden: 128
heads: 2
dropout: 0.1
