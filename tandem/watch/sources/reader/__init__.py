"""The child process that reads a stream and cuts it. Start reading at `session.read`."""
