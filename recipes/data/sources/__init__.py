"""Finding the files or the data set that a key names."""
