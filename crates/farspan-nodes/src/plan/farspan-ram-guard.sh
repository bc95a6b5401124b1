#!/bin/bash
# A ParallelCluster start-up script: farspan-ram-guard.sh PERCENT
#
# Holds each Slurm job on this node to PERCENT of the memory that it asked for, so that the jobs
# together stay within what the machine really has. cgroup.conf is shared by the whole cluster and
# is not changed: each time slurmd starts, an amended copy is mounted over it on this node alone.
set -euo pipefail

shared=/opt/slurm/etc/cgroup.conf
copy=/run/farspan-cgroup.conf
installed=/usr/local/sbin/farspan-ram-guard
drop_in=/etc/systemd/system/slurmd.service.d/farspan-ram-guard.conf

percent=${1:-}
if [[ ! $percent =~ ^([1-9][0-9]?|100)$ ]]; then
    echo "$0: expected a percentage from 1 to 100, not '$percent'" >&2
    exit 2
fi

if [[ ${2:-} == --mount ]]; then
    if mountpoint -q "$shared"; then umount "$shared"; fi
    {
        sed -E '/^[[:space:]]*(AllowedRAMSpace|ConstrainRAMSpace)[[:space:]]*=/Id' "$shared"
        printf '\nConstrainRAMSpace=yes\nAllowedRAMSpace=%s\n' "$percent"
    } >"$copy"
    chmod 644 "$copy"
    mount --bind "$copy" "$shared"
else
    install -D -m 755 "$0" "$installed"
    mkdir -p "${drop_in%/*}"
    # If the mount fails slurmd does not start, so the node never runs jobs unguarded.
    printf '[Service]\nExecStartPre=%s %s --mount\n' "$installed" "$percent" >"$drop_in"
    systemctl daemon-reload
fi
