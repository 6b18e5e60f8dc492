"""The torch path where it is more than a short formula, mostly because it is tuned for the CPU."""
