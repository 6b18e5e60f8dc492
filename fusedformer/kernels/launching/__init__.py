"""The launch machinery: the device, the choice of tiles, and recorded launches."""
