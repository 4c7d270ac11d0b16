"""Media that a request names by URL, where the operator allows that."""
