"""Code that all tiers share. It is internal, and never imports torch."""

# The version is in the source, because a checkout that is not installed has no package metadata.
__version__ = "0.1.0"
