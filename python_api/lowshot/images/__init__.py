"""From image files and arrays to features."""
