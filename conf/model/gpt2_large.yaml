# GPT-2 large: 774M parameters with its own vocabulary
layers: 36
hidden: 1280
heads: 20
dropout: 0.0
