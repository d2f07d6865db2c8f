"""What is learnt. An objective collates samples, counts the loss terms, and computes the loss and the metrics."""
