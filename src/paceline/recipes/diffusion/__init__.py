"""Denoising diffusion on images."""
