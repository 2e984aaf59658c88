#!/bin/sh
#SBATCH --job-name=eigenfold-refit
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=08:00:00
#SBATCH --dependency=singleton
# The driver and the scheduler. From this folder: sbatch refit.sbatch STORE --interface ib0
exec python refit.py "$@"
