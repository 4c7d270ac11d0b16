"""The base class of a model family, and the code that all families share."""
