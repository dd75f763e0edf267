"""The specification: plain torch, on any device, in float64 if asked. Written to be read."""
