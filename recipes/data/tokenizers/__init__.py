"""Loading and training tokenizers."""
