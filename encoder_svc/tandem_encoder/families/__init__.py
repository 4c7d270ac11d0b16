"""Model families. A family builds layouts without torch, and imports its tower only to load it."""
