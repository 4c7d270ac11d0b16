"""Tandem serves vision-language models. This package is its command line."""
