"""A decoder-only Transformer that predicts the next token of a text."""
