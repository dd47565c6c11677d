"""Fast implementations of standard operations, below the model: matmuls, attention, the fused loss and int8."""
