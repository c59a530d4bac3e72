"""sftpost delivers batches of records to SFTP servers."""

__version__ = "0.1.0"
