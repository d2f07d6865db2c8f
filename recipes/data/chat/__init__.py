"""Conversations: their forms, their templates, and the tokens that are learnt."""
