#!/usr/bin/env bash
# Runs one rayfl command on a Ray that spans the job's nodes, and requeues it if it is cut short.
# See README.md beside this file. Options of sbatch replace these:
#SBATCH --job-name=rayfl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
# Memory has no default here, because sbatch refuses --mem together with --mem-per-cpu.
set -uo pipefail

refuse() {
  echo "Error: $*" >&2
  exit 2
}

[[ ${1:-} =~ ^(run|tune|study)$ && -n ${SLURM_JOB_ID:-} ]] ||
  refuse "usage: sbatch [sbatch options] slurm.sbatch run|tune|study FILE [KEY=VALUE]... --out DIR"
out=''
for argument; do [[ $argument != --out && $argument != --out=* ]] || out=given; done
[[ -n $out ]] || refuse "add --out DIR. Without it, a requeued job would start again from round 1."
start=$(realpath --canonicalize-missing "${RAYFL_CLUSTERS:-clusters}/start.sh") # sbatch runs a copy of this file
[[ -x $start ]] || refuse "$start is missing. Submit from rayfl's checkout, or set RAYFL_CLUSTERS to its clusters/."
command -v rayfl >/dev/null || refuse "rayfl is not on the PATH. Activate its environment before sbatch."

job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID} # a bare id can mean the whole array
job=${job:-$SLURM_JOB_ID}
workers=$((SLURM_JOB_NUM_NODES - 1))
cpus=${SLURM_CPUS_PER_TASK:-1}
# Ray would size itself by the machine, and take fixed ports that another job may hold. 0 is any free port.
options=("--num-cpus=$cpus" "--num-gpus=${SLURM_GPUS_ON_NODE:-0}"
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
megabytes=${SLURM_MEM_PER_NODE:-0}
((megabytes > 0)) || megabytes=$((${SLURM_MEM_PER_CPU:-0} * ${SLURM_CPUS_ON_NODE:-$cpus}))
((megabytes > 0)) || megabytes=$((${SLURM_MEM_PER_GPU:-0} * ${SLURM_GPUS_ON_NODE:-0}))
((megabytes == 0)) ||
  options+=("--object-store-memory=$((megabytes * 300000))" "--memory=$((megabytes * 700000))")
head_options=(--port=0 --no-monitor)
if ((workers == 0)); then
  head_options+=(--node-ip-address=127.0.0.1)
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
fi
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

signal='' logs='' nodes=()
trap 'signal=${signal:-USR1}' USR1
trap 'signal=${signal:-TERM}' TERM
temporary=${RAY_TMPDIR:-${TMPDIR:-/tmp}}
[[ $temporary =~ ^/[A-Za-z0-9/._-]{0,28}$ ]] || temporary=/tmp # a socket's path has at most 107 bytes
scratch=$(mktemp -d "$temporary/rayfl-XXXXXX") || exit 1

is_alive() { kill -0 "$1" 2>/dev/null; }

# Sends SIGTERM, and gives the process's exit status.
end() {
  kill -TERM "$1" 2>/dev/null
  while is_alive "$1"; do wait "$1"; done # a signal ends a wait early
  wait "$1"
}

# Waits for a command to succeed. Fails once a signal has come, or Ray has ended.
await() {
  until "$@"; do
    [[ -z $signal ]] || return 1
    for node in "${nodes[@]}"; do is_alive "$node" || return 1; done
    sleep 0.2
  done
}

# shellcheck disable=SC2317  # await calls these
{
  has_ended() { ! is_alive "$1"; }
  all_have_joined() { (($(grep -c "Ray runtime started" "$scratch/workers.log") >= workers)); }
}

start_ray() {
  # The head is no job step, so that it outlives the SIGTERM with which a preemption warns the steps.
  "$start" head "${head_options[@]}" "${options[@]}" "--temp-dir=$scratch" >"$scratch/head.log" 2>&1 &
  nodes+=($!)
  await test -s "$scratch/ray_current_cluster" || return 1
  address=$(<"$scratch/ray_current_cluster")
  ((workers > 0)) || return 0
  : >"$scratch/workers.log"
  srun "--nodes=$workers" "--ntasks=$workers" "--exclude=$SLURMD_NODENAME" "--cpus-per-task=$cpus" \
    --export=ALL --kill-on-bad-exit=1 --label \
    "$start" worker "$address" "${options[@]}" >>"$scratch/workers.log" 2>&1 &
  nodes=($! "${nodes[@]}")
  await all_have_joined
}

# scancel sends the same SIGTERM as a preemption, so only SLURM can tell them apart.
was_cut_short() {
  local state
  state=" $(scontrol --oneliner show job "$job") "
  if [[ $state == *" JobState=RUNNING "* ]]; then
    [[ $signal == USR1 || $state =~ \ PreemptTime=[0-9] ]]
  else # SLURM has ended the job, and a preemption did so if the times agree
    [[ $state =~ \ EndTime=([^ ]+).*\ PreemptTime=([0-9][^ ]+) ]] &&
      (($(date -d "${BASH_REMATCH[1]}" +%s) - $(date -d "${BASH_REMATCH[2]}" +%s) <= 1))
  fi
}

status=130
if start_ray; then
  echo "Ray is up at $address, on $SLURM_JOB_NUM_NODES node(s)."
  RAY_ADDRESS=$address rayfl "$@" &
  run=$!
  await has_ended "$run"
  end "$run"
  status=$?
fi
for node in "${nodes[@]}"; do
  if [[ -z $signal && $status != 0 ]] && ! is_alive "$node"; then
    logs=$(tail -n 20 "$scratch"/*.log)
    status=1
  fi
  end "$node"
done
rm -rf "$scratch"

if ((status != 0 && status != 2)) && was_cut_short; then
  if ((${SLURM_RESTART_COUNT:-0} < ${RAYFL_MAX_RESTARTS:-20})); then
    echo "Requeuing job $job."
    scontrol requeue "$job"
  else
    echo "Job $job has had its ${RAYFL_MAX_RESTARTS:-20} restarts. Submit it again to resume." >&2
  fi
elif [[ -n $logs ]]; then
  printf 'Error: a Ray node ended before rayfl did. The logs end with:\n%s\n' "$logs" >&2
fi
exit "$status"
