"""Sources as token ids in the cache: how they are written, and how they are mapped into memory."""
