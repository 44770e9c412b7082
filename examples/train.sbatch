#!/usr/bin/env bash
# Trains until the end, across time limits: Slurm's warning makes the run save, and the job queues again.
#
#   sbatch --gpus-per-node=4 examples/train.sbatch python examples/train_resnet.py --engine=ddp --logdir=runs/resnet
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@" --resume=auto --checkpoint-every-minutes=30
status=$?
if [ "$status" -eq 75 ]; then  # saved, and not finished
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
