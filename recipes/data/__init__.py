"""From the `data` keys to samples."""
