"""Excel workbooks, as the files of a source. Start at `reader`."""
