"""`gacc import`: from another trainer's config to a recipe. Nothing here imports torch."""
