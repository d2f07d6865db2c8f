"""Reading quantised weights as floats, by slices. Each format gives the values that its own library gives."""
