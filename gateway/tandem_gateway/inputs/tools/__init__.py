"""Turns the tools of a request into a part of its prompt, and into a grammar."""
