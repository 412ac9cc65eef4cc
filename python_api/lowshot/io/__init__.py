"""Files and arrays in, files out. A source is recognised once, and then goes to one reader."""
