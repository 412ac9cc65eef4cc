"""HTML pages, tables and pictures of what was found."""
