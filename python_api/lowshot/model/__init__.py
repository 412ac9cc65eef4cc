"""A fitted model: choosing its method, calibrating it, growing it and saving it."""
