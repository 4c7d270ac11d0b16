"""Turns messages into tokens and back: the chat template, the tokenizer and reasoning."""
