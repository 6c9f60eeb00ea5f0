#!/bin/bash
# Runs train.py under Slurm, with one torchrun agent on each node and one rank for each GPU.
# Activate your Python environment, go to a folder that all nodes share and that holds both files:
#
#     sbatch train.sbatch --device=cuda        what follows the file's name goes to train.py
#     sbatch --nodes=4 train.sbatch            what comes before it overrides the lines below
#
# Your cluster may also want --partition and --account. Without GPUs, delete the --gpus-per-node
# line and submit with `RANKS_PER_NODE=2 sbatch train.sbatch`.

#SBATCH --job-name=ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1    # the task is the agent, which starts the ranks
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8      # for all of a node's ranks and their loader workers
#SBATCH --mem=16G              # of each node
#SBATCH --time=01:00:00        # Slurm ends the job then, finished or not
#SBATCH --output=%x-%j.out     # the job's name and number

set -euo pipefail

# These lines run once, on the job's first node. Only srun reaches the others.
ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:?this job has no GPUs, so set RANKS_PER_NODE}}
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
port=$((20000 + SLURM_JOB_ID % 10000))  # two jobs that share a node need different ports

# If the ranks choose the wrong network, name the right one; `ip -brief address` lists them.
# export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0
# export NCCL_DEBUG=INFO

# Some versions of srun don't inherit --cpus-per-task. Without --kill-on-bad-exit, the other
# nodes may wait for one that has failed.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 \
    torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="$ranks" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="${hosts[0]}:$port" \
    --rdzv-id="$SLURM_JOB_ID" \
    train.py "$@"
