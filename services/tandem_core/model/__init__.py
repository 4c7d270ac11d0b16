"""A checkpoint's configs, tokenizer and chat template."""
