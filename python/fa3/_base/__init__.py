"""What every operation is built from: checks, tensor specs, plans, and the one path from a call to its launches."""
