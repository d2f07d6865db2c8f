# GPT-2: 124M parameters with its own vocabulary
layers: 12
hidden: 768
heads: 12
dropout: 0.0
