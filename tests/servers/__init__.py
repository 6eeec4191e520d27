"""Tests that need a server's Python code on the path."""
