"""Streams the rows of JSON, JSONL, CSV, Parquet and Excel files, of folders of them, and of hub datasets."""
