"""The pluggable parts of a step: each file holds one protocol and its implementations."""
