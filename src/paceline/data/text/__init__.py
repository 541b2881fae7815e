"""Text into token ids: read, cut, tokenise in parallel, and store."""
