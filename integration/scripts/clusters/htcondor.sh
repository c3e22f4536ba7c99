#!/bin/sh
# Starts a pool of one machine on a simulated host. The argument lists its GPUs.
set -eu
dir=/run/sim/condor
useradd --system condor
install -d -o condor "$dir" "$dir/log" "$dir/lock" "$dir/run" "$dir/spool" "$dir/execute"
rm -f /etc/condor/config.d/*
cat >/etc/condor/condor_config.local <<END
use role : personal
CONDOR_HOST = node
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
LOG = $dir/log
LOCK = $dir/lock
RUN = $dir/run
SPOOL = $dir/spool
EXECUTE = $dir/execute
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
UID_DOMAIN = node
TRUST_UID_DOMAIN = true
DISCARD_SESSION_KEYRING_ON_STARTUP = false
NUM_CPUS = 4
RUNBENCHMARKS = false
UPDATE_INTERVAL = 1
UPDATE_OFFSET = 0
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 1
MACHINE_RESOURCE_GPUs = $1
END
condor_master
