"""Clients for partners' servers. They turn their libraries' errors into `RemoteError`."""
