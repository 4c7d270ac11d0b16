"""Compares the input with the lines of earlier runs, to find the rows that are left to do."""
