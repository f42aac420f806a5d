#!/usr/bin/env bash
# Runs one Ray node in the foreground, until Ctrl-C or SIGTERM. See README.md beside this file.
set -euo pipefail

usage="usage: start.sh head [ray start options]
       start.sh worker HEAD:PORT [ray start options]"

refuse() {
  echo "Error: $*" >&2
  exit 2
}

role=${1:-}
if [[ $role == head ]]; then
  options=(--head --include-dashboard=false "${@:2}")
elif [[ $role == worker && ${2:-} =~ ^[^-].*:[0-9]+$ ]]; then
  options=("--address=$2" "${@:3}")
else
  echo "$usage" >&2
  exit 2
fi
for option in "${options[@]}"; do
  [[ $option != --dashboard-host* ]] ||
    refuse "the dashboard listens on loopback only. Remove --dashboard-host, and use an SSH tunnel."
done

python=${PYTHON:-python3}
"$python" -c 'import importlib.util as util, sys; sys.exit(not util.find_spec("ray"))' ||
  refuse "$python has no Ray. Activate the environment that has rayfl, or set PYTHON to its interpreter."

if [[ -z ${RAY_AUTH_TOKEN:-} ]]; then
  token=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
  if [[ $role == head && ! -e $token ]]; then
    (umask 077 && mkdir -p "$(dirname "$token")" &&
      "$python" -c 'import secrets; print(secrets.token_hex(32), end="")' >"$token")
    echo "Wrote a new token to $token. Copy it to the other nodes."
  fi
  [[ -s $token ]] || refuse "there is no token in $token. Copy the head's there, or set RAY_AUTH_TOKEN."
  [[ $(stat --dereference --format=%a "$token") == ?00 ]] ||
    refuse "other users have access to $token. Run: chmod 600 $token"
  RAY_AUTH_TOKEN_PATH=$(realpath --no-symlinks "$token")
  export RAY_AUTH_TOKEN_PATH
fi
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off
# Ray would wait for the node to fall idle, which rayfl's actors never do.
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=${RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S:-0}

# It holds Ray's sockets and logs, out of other users' reach.
temporary=${RAY_TMPDIR:-${TMPDIR:-/tmp}}
[[ $temporary =~ ^/[A-Za-z0-9/._-]{0,28}$ ]] || temporary=/tmp # a socket's path has at most 107 bytes
scratch=$(mktemp -d "$temporary/rayfl-XXXXXX")
node='' stopping=''
# shellcheck disable=SC2317  # the trap calls it
stop() {
  stopping=yes
  [[ -z $node ]] || kill -TERM "$node" 2>/dev/null || true
}
trap stop INT TERM HUP

set -m # the node gets a process group of its own
"$python" "$(dirname "$(realpath "$0")")/node.py" "$scratch" \
  --block "--temp-dir=$scratch" "${options[@]}" </dev/null &
node=$!
set +m
[[ -z $stopping ]] || stop

status=0
while kill -0 "$node" 2>/dev/null; do wait "$node" || true; done # a signal ends a wait early
wait "$node" || status=$?
kill -KILL -- "-$node" 2>/dev/null || true # Ray's agents would linger for a minute

if [[ -n $stopping || $status == 0 ]]; then
  rm -rf "$scratch"
  exit 0
fi
if compgen -G "$scratch/session_*" >/dev/null; then
  echo "The node failed. Ray's logs are in $scratch." >&2
else
  rm -rf "$scratch"
fi
exit "$status"
