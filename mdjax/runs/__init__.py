"""Trains a whole model from a config."""
