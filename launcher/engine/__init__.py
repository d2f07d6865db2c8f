"""Where weights and gradients live, and how they travel between ranks."""
