"""What all tiers share. Internal, and free of torch."""
