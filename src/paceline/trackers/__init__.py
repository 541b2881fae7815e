"""Sending what a run writes elsewhere: to TensorBoard, to Weights & Biases and to a mirror."""
