"""A masked autoencoder on images."""
