"""Attention: a `Call` is checked into a `Problem`, planned once, and then run. docs/architecture.md has the tour."""
