"""Looking at what the tower would get, without loading it."""
