"""`tandem bench`: load on a server, timed where its caller stands."""
