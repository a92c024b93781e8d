"""A trained model: inference, attribution and serialization."""
