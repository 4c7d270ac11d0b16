"""The HTTP and gRPC APIs that clients call, and the chat page."""
