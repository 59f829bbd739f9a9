#!/bin/sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=60 \
    train run train.py --distribution torch_distributed --set autosave=true \
    --channel train=data -- "$@"
