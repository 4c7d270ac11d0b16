"""What the encoder keeps: uploaded files, embeddings and leases."""
