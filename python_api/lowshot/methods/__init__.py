"""What a low-shot method is, the methods, and their names."""
