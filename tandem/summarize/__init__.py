"""`tandem summarize`: a summary with times for each source of a job. Start reading at `api`."""
