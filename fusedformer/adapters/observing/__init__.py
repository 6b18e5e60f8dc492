"""Running a module's real code on fake tensors, and noting what it does. The result is an `Observation`."""
