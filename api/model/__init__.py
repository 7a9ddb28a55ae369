"""An optimized model: how it is called, kept true to the original, and saved."""
