"""The distributed eigensolver, on the blocked operator A = I - P."""
