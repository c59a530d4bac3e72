"""The client behind `sftpost send`, which posts records in batches, and `sftpost put`."""
