"""Fetching and reading the files of `model.pretrained`."""
