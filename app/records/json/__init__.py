"""Records held as JSON text. Their views, typed tables included, come from `JsonRecords`."""
