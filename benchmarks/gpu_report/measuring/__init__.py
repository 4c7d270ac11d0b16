"""Times work on a GPU, and compares the times with their floors."""
