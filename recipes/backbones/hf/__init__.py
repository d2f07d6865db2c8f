"""Any language model or classifier of `transformers`."""
