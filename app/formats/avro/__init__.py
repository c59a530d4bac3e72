"""Writing Avro."""
