"""Sending metrics to other tools."""
