#!/bin/sh
# Starts a cluster of one machine on a simulated host. Debian's Grid Engine has no resource maps, so a
# prolog gives each job the GPUs in the argument, as sites do.
set -eu
export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
spool=/var/spool/gridengine common=$SGE_ROOT/default/common
mkdir -p "$common" "$spool/spooldb" "$spool/qmaster" "$spool/execd"
sed 's/sgeadmin/none/' /usr/share/gridengine/default-bootstrap >"$common/bootstrap"
echo node >"$common/act_qmaster"
sed -i 's/^load_report_time.*/load_report_time 00:00:01/' /usr/share/gridengine/default-configuration
/usr/share/gridengine/scripts/init_cluster "$SGE_ROOT" default "$spool/spooldb" root
sge_qmaster
# The daemon detaches before it listens.
timeout 30 sh -c 'until qconf -sh >/dev/null 2>&1; do sleep 0.1; done'
qconf -as node
qconf -ssconf | sed 's/^schedule_interval.*/schedule_interval 0:0:1/' >"$spool/scheduler"
qconf -Msconf "$spool/scheduler"
cat >"$spool/prolog" <<END
#!/bin/sh
echo SGE_GPU=$1 >>"\$SGE_JOB_SPOOL_DIR/environment"
END
chmod +x "$spool/prolog"
sge_execd
qconf -sq | sed "s/^qname.*/qname gpu.q/; s/^hostlist.*/hostlist node/; s/^pe_list.*/pe_list NONE/
  s/^load_thresholds.*/load_thresholds NONE/; s|^shell .*|shell /bin/sh|
  s|^prolog.*|prolog root@$spool/prolog|" >"$spool/queue"
qconf -Aq "$spool/queue"
