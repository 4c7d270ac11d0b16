"""Reads Parquet. Importing its modules imports pyarrow, which is an extra."""
