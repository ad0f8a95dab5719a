"""Streaming statistics and their files."""
