"""One module for each format. Its suffix is listed in `api.FORMATS`."""
