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

srun --wait=60 --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@" --resume=auto --checkpoint-every-minutes=30
status=$?
# 75: saved, and not finished. 138: the warning has come before training began.
if [ "$status" -eq 75 ] || [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
