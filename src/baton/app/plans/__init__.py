"""What a blueprint works out for each engine: back ends, devices, memory and defaults."""
