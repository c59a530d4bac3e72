"""Sources: files on a server, fed to destinations."""
