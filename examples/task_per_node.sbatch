#!/bin/bash
# One task on each node starts a rank for each of its GPUs. With gacc's environment active:
#   sbatch examples/task_per_node.sbatch +recipe=bert [overrides]
# Options before the file name win over those below: sbatch --nodes=4 --partition=gpu ...
#SBATCH --job-name=gacc
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The shell outlives a signal, so that the ranks have time to save.
trap : TERM USR1
srun --wait=60 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" gacc train "$@"
