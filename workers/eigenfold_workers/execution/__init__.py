"""How stages run: tasks on Dask, their data in scratch storage, their progress in a journal."""
