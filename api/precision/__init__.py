"""Low precision: calibration, and the choice of each layer's types."""
