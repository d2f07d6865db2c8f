"""The files that an export has beside its weights."""
