"""fa3 inside diffusers. Only `activate` and `deactivate` import this package."""
