"""`tandem inspect`: shows the pixels that the tower would get, without loading the tower."""
