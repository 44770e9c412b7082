#!/usr/bin/env bash
# Trains until the end, across time limits: Slurm's warning makes the run save, and the job queues again.
#
#   sbatch --gpus-per-node=8 examples/train.sbatch python examples/train_resnet.py --engine=ddp --logdir=runs/resnet
#
# Flags of sbatch override the lines below. Each node runs one task, which starts a rank for each of its GPUs.
# The warning comes 300 s before the limit, which has to be enough for a validation, an update and a save.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The tasks end each other after an error. Slurm must not, whatever the site's default: the first one may still be
# exporting the model when the others have finished.
srun --wait=0 --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  "$@" --resume=auto --checkpoint-every-minutes=30
status=$?
# 75: saved, and not finished. 138: the warning has come before training began.
if [ "$status" -eq 75 ] || [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
