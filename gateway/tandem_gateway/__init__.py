"""The gateway serves the HTTP and gRPC APIs. Start reading at `Chat.complete` in chat.py."""
