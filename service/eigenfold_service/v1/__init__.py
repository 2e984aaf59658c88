"""Stubs that proto/generate.py writes from proto/eigenfold/v1."""
