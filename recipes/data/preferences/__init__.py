"""Pairs of replies, and single replies with a label. They are rendered and tokenised as conversations are."""
