"""Loads: data files that a control file names."""
