"""What every part needs while it runs: the device, torch's state, progress and settings."""
