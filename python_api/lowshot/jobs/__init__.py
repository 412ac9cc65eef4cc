"""Whole jobs, from what a user gives to the files that they asked for. Python and the commands share them."""
