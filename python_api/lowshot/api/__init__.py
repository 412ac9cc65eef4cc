"""The classifier that users and the commands call."""
