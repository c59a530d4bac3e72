"""Delivery to an SFTP server."""
