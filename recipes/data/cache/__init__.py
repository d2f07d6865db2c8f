"""The cache on disk: folders that are named by a digest of what they were built from."""

from gacc.recipes.data.cache.entries import digest, entry, folder, is_entry

__all__ = ["digest", "entry", "folder", "is_entry"]
