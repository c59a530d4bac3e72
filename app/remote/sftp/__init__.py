"""SFTP over an SSH connection."""
