"""A client of Amazon S3 and of stores with its API. Importing its modules loads botocore."""
