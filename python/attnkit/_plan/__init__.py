"""`attnkit plan`."""
