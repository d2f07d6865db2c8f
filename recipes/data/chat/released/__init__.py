"""The rules by which earlier editions turned conversations into tokens. Only a run that began with them uses them."""
