"""Writes a model in formats that run without mdjax."""
