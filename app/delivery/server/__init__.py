"""Lands files in a folder on an SFTP or FTP server, through an `UploadSession`."""
