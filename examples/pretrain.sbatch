#!/bin/bash
# Pre-trains llama_135m at a flat rate, cools a branch down, and exports that. With gacc's environment active:
#   sbatch examples/pretrain.sbatch FOLDER FLAT_UPDATES DECAY_UPDATES [overrides]
#   sbatch examples/pretrain.sbatch runs/135m 4000 1000 'data.path=tokens/*.bin'
# A requeued job goes on from where it was. With more flat updates, a later job lengthens the same trunk.
#SBATCH --job-name=gacc-pretrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

folder=${1:?Name a folder} flat=${2:?Give the updates at the flat rate} decay=${3:?Give the updates of the decay}
shift 3
branch=$folder/cooled-at-$flat

# The shell outlives a signal, so that the ranks have time to save.
trap : TERM USR1
train() { srun --wait=60 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" gacc train "$@"; }

train +recipe=llama_135m "$@" run.dir="$folder/trunk" train.steps="$flat" schedule.decay_steps=0 || exit
train checkpoint.branch_from="$folder/trunk/checkpoints/step-$flat" run.dir="$branch" \
    train.steps="$((flat + decay))" schedule.decay_steps="$decay" || exit
gacc export "$branch" "$branch/export" --dtype bf16
