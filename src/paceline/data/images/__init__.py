"""Images: found in folders and archives, decoded once, and read back a batch at a time."""
