"""The thread that runs the model, one step at a time."""
