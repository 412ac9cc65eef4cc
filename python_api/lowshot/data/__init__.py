"""Features, labels and class statistics, and the files that hold them."""
