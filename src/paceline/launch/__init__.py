"""Starting ranks, and telling each which one it is."""
