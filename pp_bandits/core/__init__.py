"""Contracts, records, settings as data, errors and argument checks."""
