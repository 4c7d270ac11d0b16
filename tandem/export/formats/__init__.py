"""One module for each format. Its `write(lines, file)` is listed in `api.FORMATS`."""
