"""Where the time goes. Standard library only, so that it can run inside any script."""
