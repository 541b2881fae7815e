"""Per-frame features in, text out: projectors in front of a causal language model, in the way of LLaVA."""
