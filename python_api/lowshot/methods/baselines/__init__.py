"""Simpler methods, to use and to compare against."""
