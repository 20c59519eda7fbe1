# shellcheck shell=bash disable=SC2154
# What the nodes of k8s-nodes and k8s-local have in common. It writes into the folder $run, and reads
# $runtime, $control and $cgroup_driver.

# It is the sandbox's image too, in place of Kubernetes's pause.
make_lab_image() {
    local applet layer image=$run/image
    mkdir -p "$image"/root/{busybox,etc,usr,tmp}
    cp /bin/busybox "$image/root/busybox"
    for applet in $(/bin/busybox --list); do
        [ "$applet" = busybox ] || ln -s busybox "$image/root/busybox/$applet"
    done
    ln -s usr/bin usr/lib usr/lib64 "$image/root"
    tar -C "$image/root" -cf "$image/layer.tar" .
    layer=$(sha256sum <"$image/layer.tar")
    cat >"$image/config.json" <<JSON
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:${layer%% *}"]},
 "config": {"Env": ["PATH=/usr/bin:/usr/sbin:/busybox"], "Cmd": ["/busybox/sleep", "2147483647"]}}
JSON
    echo '[{"Config": "config.json", "RepoTags": ["localhost/lab:1"], "Layers": ["layer.tar"]}]' >"$image/manifest.json"
    tar -C "$image" -cf "$run/lab.tar" manifest.json config.json layer.tar
}

configure_kubelet() {
    # An emulated kubelet would take seconds to make an RSA key of its own.
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=kubelet \
        -keyout "$run/kubelet.key" -out "$run/kubelet.crt" 2>/dev/null
    cat >"$run/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
healthzPort: 0
tlsCertFile: $run/kubelet.crt
tlsPrivateKeyFile: $run/kubelet.key
# Only the lab's own network reaches it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: $cgroup_driver
clusterDNS: [$control]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
# An image that is collected could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi}
runtimeRequestTimeout: 5m
YAML
}

# configure_containerd CRI-SETTINGS RUNC-SETTINGS
configure_containerd() {
    cat >"$run/containerd.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/lab:1"
disable_apparmor = true
$1
cni = {bin_dir = "$runtime/usr/lib/cni", conf_dir = "/run/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
$2
options = {SystemdCgroup = $([ "$cgroup_driver" = systemd ] && echo true || echo false)}
TOML
}
