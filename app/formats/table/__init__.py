"""What the formats with columns (CSV, Parquet and Avro) share."""
