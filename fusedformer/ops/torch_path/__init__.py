"""Each op's fallback from torch's own functions, in a file named like the op's. Much of it is tuned for the CPU."""
