"""File formats. Each reader streams one file as documents, and `readers.py` has the table of them."""
