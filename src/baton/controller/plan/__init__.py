"""What is decided before any worker starts: back ends, devices, memory and defaults."""
