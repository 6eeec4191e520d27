"""Sweeps of one size at a time, to find the steps in fa3's speed."""
