#!/bin/bash
# Writes shim/runtime/start-code.ld: the functions that a start runs, in the order of their first
# call. Needs root, gdb and jq. A stale list costs only speed.
set -euo pipefail
cd "$(dirname "$0")/../.."
list=$PWD/shim/runtime/start-code.ld
work=/run/start-code

if [ -z "${SIMNODE:-}" ]; then
    cargo build --workspace
    # Any change to the profile itself would change which of two equal functions is kept.
    install /dev/stdin target/keep-names <<'END'
#!/bin/bash
exec "${@/#strip=symbols/strip=none}"
END
    RUSTC_WRAPPER=$PWD/target/keep-names cargo build --release --target-dir target/named
    exec target/debug/simnode nvswitch8 integration/scripts/start-code.sh
fi
mount --bind target/named/release/gpushim /usr/local/bin/gpushim

mkdir -p $work/rootfs/{dev/dri,dev/gpushim,etc/ld.so.conf.d,usr/bin}
cp /etc/ld.so.{cache,conf} $work/rootfs/etc
jq '.hooks = {} | .root.path = "rootfs" | .mounts |= map(select(.type != "bind"))' \
    integration/tests/bundles/docker.json >$work/plain.json
install -Dm644 -t /etc/cdi packaging/cdi/fuse.yaml
[ -e /dev/fuse ] || mknod /dev/fuse c 10 229
cd $work
sed -i '1i runtimes = ["runc"]' /etc/gpushim/config.toml
ln -s gpushim /usr/local/bin/gpushim-true
gpushimctl discover >/dev/null

nm /usr/local/bin/gpushim | grep ' [itTW] ' >functions
# One breakpoint for each function, which goes when it is first hit.
{
    echo 'set breakpoint always-inserted on'
    awk '!seen[$1]++ { print "tbreak *0x" $1 }' functions
    printf '%s\n' run 'while 1' "printf \"called %016lx\\n\", \$pc" continue end
} >commands
traced() {
    # gdb ends with an error, as the program is gone.
    gdb -batch -x commands --args /usr/local/bin/gpushim-true "$@" >>calls 2>&1 <<<'{"id": "id"}' || true
}

traced state id
cp plain.json config.json
traced --log log --log-format json create id
jq '.process.env += ["NVIDIA_VISIBLE_DEVICES=all"]' plain.json >config.json
traced --log log --log-format json create id
mount -t tmpfs tmpfs rootfs/dev/gpushim
for stage in createContainer poststop; do
    traced --gpushim-hook "$(jq -r ".hooks.${stage}[0].args[2]" config.json)"
done
test -s rootfs/dev/gpushim/bin/nvidia-smi
for run in gpushim-true traced; do
    rm -rf /run/gpushim/containers/*
    jq '.annotations["cdi.k8s.io/a"] = "example.com/fuse=default"' plain.json >config.json
    $run --log log --log-format json create id
done

# What differs between builds is left open: crates' hashes, references back into the name, and at its
# end the crate whose copy was kept. The C library has a section for each file.
{ nm -A "$(cc -print-file-name=libc.a)" 2>/dev/null || true; } >libc
{
    echo '/* Written by integration/scripts/start-code.sh. */'
    echo '*(.iplt) *(.text.main) *crt1.o(.text*) *crtbegin*.o(.text*) *libgcc_eh.a:unwind-dw2-fde*(.text*)'
    awk '
        FILENAME == "libc" && $2 ~ /^[itTW]$/ { split($1, place, ":"); file[$3] = place[2] }
        FILENAME == "functions" { names[$1] = names[$1] " " $3 }
        FILENAME == "calls" && $1 == "called" {
            for (n = split(names[$2], called, " "); n > 0; n--) {
                name = called[n]
                if (name ~ /^_R/) {
                    gsub(/Cs[0-9a-zA-Z]+_/, "Cs*_", name); gsub(/B[0-9a-zA-Z]?[0-9a-zA-Z]?_/, "B*_", name)
                    sub(/(Cs\*_[0-9]+[a-z_]+|B\*_)?(\.[0-9]+)?$/, "", name)
                    line = "*(.text*." name "*)"
                } else if (name in file) {
                    name = file[name]; sub(/-(avx|evex|sse).*/, "-*", name)
                    line = "*libc.a:" name "(.text* .rodata)"
                } else continue
                if (!seen[line]++) print line
            }
        }' libc functions calls
} >"$list"
