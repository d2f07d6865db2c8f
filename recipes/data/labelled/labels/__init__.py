"""The kinds of label, one a file: how a source spells each, how the cache holds it, and what guessing scores."""
