"""Lands files in a bucket. A multipart upload is the temporary file of the rules in `server`."""
