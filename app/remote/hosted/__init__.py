"""The hosted SFTP server, and the files that its accounts upload."""
