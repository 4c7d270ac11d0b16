"""A stand-in for a GPU. It takes the floor's time and computes nothing."""
