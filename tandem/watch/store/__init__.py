"""The files that `tandem watch` writes, and resumes from."""
