"""/v1/chat/completions and /tokenize."""
