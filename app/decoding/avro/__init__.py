"""Reading Avro container files."""
