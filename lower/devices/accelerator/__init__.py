"""What is derived from an accelerator's description: assembler, simulator and compiler."""

__all__: list[str] = []
