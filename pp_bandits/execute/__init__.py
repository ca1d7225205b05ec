"""Compiled programs on cores, devices and clusters."""
