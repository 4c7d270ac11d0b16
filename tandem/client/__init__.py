"""The Python client of a gateway. Its public names are exported by `tandem`."""
