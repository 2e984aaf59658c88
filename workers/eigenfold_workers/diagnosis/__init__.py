"""What an input is like, before any fit: its dimension, its graph, and the settings that suit it."""
