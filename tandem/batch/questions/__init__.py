"""Decides what to ask about each row, and turns the answers into columns."""
