"""Mathematics, kernels, the model format and the store. No Dask, no gRPC."""
