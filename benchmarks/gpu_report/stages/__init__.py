"""One module for each kind of job. Each has a function `main(run)`."""
