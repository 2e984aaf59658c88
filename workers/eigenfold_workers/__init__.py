"""The Dask stages of a fit: inputs, cells, graph, kernel, solve, landmarks, publish."""
