# GPT-2 XL: 1.56B parameters with its own vocabulary
layers: 48
hidden: 1600
heads: 25
dropout: 0.0
