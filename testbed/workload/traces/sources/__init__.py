"""Opens a CSV, JSON or Parquet file as named columns."""
