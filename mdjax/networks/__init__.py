"""Networks as pure Flax modules. Images are [batch, height, width, 3] in 0..255."""
