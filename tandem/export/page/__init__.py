"""The HTML export: a timeline for each source, or a gallery of rows."""
