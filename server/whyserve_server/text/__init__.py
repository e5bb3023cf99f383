"""Tokenization, inference and explanation methods for text models."""
