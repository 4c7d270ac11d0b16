"""One module for each kind of URL. Each uses fsspec's client, and so its settings and keys."""
