"""The client behind `sftpost send`: cuts files into batches and posts them to a service."""
