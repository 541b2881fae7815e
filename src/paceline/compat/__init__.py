"""Other tools' command lines, each translated into one of ours. Nothing here trains."""
