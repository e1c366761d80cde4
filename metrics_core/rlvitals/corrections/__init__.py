"""What a correction is: weights, rejection criteria and verl's presets. It needs no torch."""
