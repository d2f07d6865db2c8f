"""The shipped tasks and their data."""
