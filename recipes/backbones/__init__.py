"""The models. A backbone builds, initialises, splits and exports one, and gives its hidden states and its head."""
