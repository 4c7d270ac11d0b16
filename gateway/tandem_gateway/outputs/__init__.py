"""Turns the decoder's tokens into the text that the client receives."""
