"""The loop IR, its builder, and its translation to LLVM."""
