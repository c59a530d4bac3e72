"""FTP and FTPS, through ftplib in threads."""
