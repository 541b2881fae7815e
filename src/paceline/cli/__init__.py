"""The command line: parse, dispatch, print. Only the commands that run a model import torch."""
