# GPT-2 medium: 355M parameters with its own vocabulary
layers: 24
hidden: 1024
heads: 16
dropout: 0.0
