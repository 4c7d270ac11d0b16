"""`tandem bench`: a load test, timed at the client. Start reading at `run.run`."""
