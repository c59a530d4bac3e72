"""Turns records into files. Nothing here uses the network."""
