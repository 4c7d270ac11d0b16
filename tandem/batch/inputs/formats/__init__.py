"""One module for each format of input file. Each has `read(file, stream)`, which yields records."""
