"""An encoder-decoder Transformer that translates sentences."""
