"""One HTML page about a run, or about two. It has no script and loads nothing: its charts are inline SVG."""
