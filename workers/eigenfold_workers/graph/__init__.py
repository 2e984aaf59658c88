"""The kNN graph: cells, neighbour search, and the kernel on its edges."""
