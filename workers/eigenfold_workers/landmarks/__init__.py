"""Landmarks: choosing them, indexing them, giving them values, and calibrating the projector."""
