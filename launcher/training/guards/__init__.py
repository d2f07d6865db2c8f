"""Warnings and errors for the usual mistakes in a user's own task, cheap enough for every `gacc train`."""
