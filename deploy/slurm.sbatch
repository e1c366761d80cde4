#!/usr/bin/env bash
# Runs a command under srun, with a sidecar beside it on the job's batch node:
#
#     sbatch --nodes=4 --ntasks-per-node=8 deploy/slurm.sbatch python train.py
#
# KEEP_DIR    gets the token, the sidecar's log and, at the end, its data. One job at a time.
# LOCAL_DISK  holds the database meanwhile, because SQLite's log does not work over NFS.
#
# Slurm ends the tasks before the time limit, which leaves time to copy the data.
#SBATCH --signal=TERM@120
set -uo pipefail

if (($# == 0)); then
    echo "Give the training command: sbatch slurm.sbatch python train.py" >&2
    exit 2
fi

keep=${KEEP_DIR:-$PWD/rlvitals-${SLURM_JOB_ID:?Submit this script with sbatch.}}
port=${RLVITALS_PORT:-$((10000 + SLURM_JOB_ID % 20000))} # Jobs may share a node.
url=http://${SLURMD_NODENAME:?Submit this script with sbatch.}:$port
scratch='' sidecar='' served=''

# A subshell, so that the trainer keeps its own umask.
prepare() (
    umask 077
    mkdir -p "$keep" || exit
    if [[ ! -s $keep/token ]]; then
        od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$keep/token" || exit
    fi
    : >>"$keep/sidecar.log" || exit
    # A requeued job goes on with its history. Only data.old is there if `save` was cut short.
    for kept in "$keep/data" "$keep/data.old"; do
        if [[ -d $kept ]]; then
            cp -a "$kept" "$scratch/data"
            exit
        fi
    done
)

start() {
    scratch=$(mktemp -d "${LOCAL_DISK:-${SLURM_TMPDIR:-/tmp}}/rlvitals.XXXXXX") || return
    prepare || return
    # Other users can read a command line, so the token goes by the environment.
    RLVITALS_TOKEN=$(<"$keep/token") || return
    export RLVITALS_TOKEN RLVITALS_URL=$url
    local direct=${no_proxy:-${NO_PROXY:-}} # A cluster's proxy seldom reaches its nodes.
    [[ $direct == '*' ]] || export no_proxy=$SLURMD_NODENAME${direct:+,$direct}
    local log=$keep/sidecar.log deadline=$((SECONDS + 120)) before
    before=$(grep -c ' Serving http' "$log")
    env -u RLVITALS_NO_AUTH rlvitals serve --host "${RLVITALS_HOST:-0.0.0.0}" --port "$port" \
        --public-url "${RLVITALS_PUBLIC_URL:-$url}" --data-dir "$scratch/data" >>"$log" 2>&1 &
    sidecar=$!
    # Another job's sidecar could answer on the port, so wait for the line that ours logs.
    until (($(grep -c ' Serving http' "$log") > before)); do
        if ((SECONDS > deadline)) || ! kill -0 "$sidecar" 2>/dev/null; then
            tail -n 5 "$log" >&2
            return 1
        fi
        sleep 0.2
    done
    served=yes
}

# The earlier copy stays until the new one is whole.
save() {
    rm -rf "$keep/data.new" && cp -a "$scratch/data" "$keep/data.new" || return
    if [[ -d $keep/data ]]; then
        rm -rf "$keep/data.old" && mv "$keep/data" "$keep/data.old" || return
    fi
    mv "$keep/data.new" "$keep/data" && rm -rf "$keep/data.old"
}

finish() {
    trap '' TERM INT
    if [[ $sidecar ]]; then
        kill "$sidecar" 2>/dev/null
        wait "$sidecar"
    fi
    if [[ $served ]]; then
        if ! save; then
            echo "rlvitals: can't copy to $keep. The data is in $SLURMD_NODENAME:$scratch/data." >&2
            return
        fi
        echo "rlvitals: to see the run again, use rlvitals serve --data-dir $keep/data"
    fi
    [[ -z $scratch ]] || rm -rf "$scratch"
}

trap finish EXIT
# Slurm signals the tasks itself. Bash runs this once srun has returned, and then `finish`.
trap 'exit 143' TERM

if start; then
    echo "rlvitals: watch the run at $url, with the token in $keep/token"
else
    echo "rlvitals: the sidecar did not start, so this job trains without it." >&2
    export RLVITALS_ENABLED=false
fi
srun --export=ALL "$@"
