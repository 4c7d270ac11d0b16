"""Turns a run's timings into results, a table and a plot."""
