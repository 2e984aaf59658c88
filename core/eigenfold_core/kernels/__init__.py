"""Serial numba kernels that release the GIL; Dask and the server bring the threads."""
