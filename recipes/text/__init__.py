"""Text for the shipped tasks."""
