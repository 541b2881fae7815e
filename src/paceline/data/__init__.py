"""Preparing data, and deciding which samples make up each step. NumPy only."""
