"""Dividing a source into training data and held-out data, with no copy of the one in the other."""
