"""A model's files and configs, and the facts about its family."""
