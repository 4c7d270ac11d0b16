"""InternVL, original and -hf: square tiles and frames, 1-D positions, one plane."""
