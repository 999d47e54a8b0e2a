"""Streams the rows of JSON, JSONL, CSV and Parquet files, of folders of them, and of hub datasets."""
