"""Warnings and errors for the usual mistakes in a task, cheap enough for every `gacc train`."""
