#!/usr/bin/env bash
# Submit a tiny run to a throwaway one-node SLURM on loopback. Needs root, and Debian's slurmctld, slurmd and munge.
set -euo pipefail
rl="$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/rl"
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
daemons=()
trap 'scancel --me || true; kill "${daemons[@]}"; wait' EXIT

export SLURM_CONF="$work/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work/munge.socket
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=main Nodes=localhost Default=YES
CONF
echo "CgroupPlugin=cgroup/v1" > cgroup.conf
mkdir state spool

mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$work/munge.socket" --pid-file munged.pid --seed-file seed \
    2> munged.log & daemons+=($!)
sleep 1
slurmctld -D 2> slurmctld.log & daemons+=($!)
slurmd -D -N localhost 2> slurmd.log & daemons+=($!)
timeout 60 bash -c 'until [ "$(sinfo -h -o %t 2>/dev/null)" = idle ]; do sleep 1; done' || { tail ./*.log; exit 1; }

"$rl" @ reverse_text/tiny --max-steps 3 --output-dir "$work/my outputs" --monitors.wandb.mode offline \
    --slurm.partition main --slurm.time 10:00 --deployment.num-train-gpus 0 --deployment.num-infer-gpus 0
timeout 600 bash -c 'while [ -n "$(squeue -h)" ]; do sleep 1; done'

cat "my outputs"/tiny/logs/slurm-*.log
scontrol show job 1 | grep JobState=COMPLETED
test "$(wc -l < "my outputs/tiny/metrics.jsonl")" = 3
