#!/bin/bash
# usage: sbatch [--nodes N] shardbench.sbatch SCENARIO [OPTION...]
#SBATCH --job-name=shardbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
#SBATCH --no-kill

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
# One task a rank. If a node is lost, the others must stay to record that.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --no-kill \
  shardbench run "$@" --out "$SLURM_SUBMIT_DIR/results"
