"""What all tiers share. Internal, and free of torch."""

# Here and not in the package's metadata, which a checkout has only once it is installed.
__version__ = "0.1.0"
