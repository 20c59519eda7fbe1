# docs/kubernetes.md explains these.

image:
  # Required: where you pushed what `make image` built.
  repository: ""
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# host:      RDMA, on the node's own network interfaces.
# secondary: RDMA, on the interfaces that Multus attaches for rdma.networks.
# sockets:   no RDMA and no privilege. A node's devices are ignored.
mode: host

rdma:
  # What the device plugin calls its resource, and how many a pod takes. The examples of NVIDIA's
  # network operator call it rdma/rdma_shared_device_a.
  resource: rdma/hca_shared_devices_a
  count: 1
  # Pods run on the nodes where this label is "true". Empty for every node.
  nodeLabel: feature.node.kubernetes.io/rdma.available
  # NetworkAttachmentDefinitions, as [NAMESPACE/]NAME[@INTERFACE].
  networks: []

# weftd's user and group. InfiniBand's umad devices are often root's alone: then use 0, or give
# the group that owns them. A pod that cannot open them has no path queries and no InfiniBand rail.
user: 65532
supplementalGroups: []

ports:
  grpc: 7460
  messaging: 7461
  http: 9460

tls:
  # A Secret with tls.crt, tls.key, and in ca.crt the authority of the clients' certificates.
  # Without one, the chart makes an authority, and certificates for weftd and for each client.
  # Argo CD and `helm template` need one.
  existingSecret: ""
  # More names and addresses for weftd's certificate, such as "*.nodes.example.com".
  extraNames: []
  extraAddresses: []
  # How long the certificates that the chart makes are valid. Their authority has twice as long.
  days: 1825

# The permissions of each client, by the name in its certificate.
clients:
  admin: [view, resolve, admit, data, admin]

clusterKey:
  # A Secret with the key file in cluster.key. Without one, the chart makes a key.
  # Argo CD and `helm template` need one.
  existingSecret: ""

# These apply to the modes with RDMA.
jobs:
  # Lets weftd see the node's jobs: the pod gets hostPID, and the names in /var/log/containers.
  enabled: true
  # Also runs weft-tracer, as root with the capabilities that eBPF needs.
  tracer: true
  tracerResources:
    requests:
      cpu: 10m
      memory: 32Mi

# Has the pods probe each other.
mesh: true
clusterDomain: cluster.local

# weft-fleet, which keeps incidents and gives a faulty Node a condition: see docs/fleet.md.
# It needs `fleet: [view]` among the clients.
fleet:
  enabled: false
  replicas: 1
  # "off", "dry-run" or "on".
  taint: "off"
  # With tls.existingSecret, a Secret with the client's tls.crt and tls.key, and weftd's authority in ca.crt.
  clientSecret: ""
  # A PersistentVolumeClaim for the incidents. Without one, they end with the pod.
  existingClaim: ""
  # Any other setting of docs/fleet.md.
  config:
    log:
      format: json
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
  nodeSelector: {}
  tolerations: []

# Serves the status page on ports.http, under the same mutual TLS as gRPC, to clients with `view`.
statusPage: false

state:
  # hostPath outlives the pod, and emptyDir does not. auto is emptyDir in sockets mode, else hostPath.
  volume: auto
  # Empty for /var/lib/weft-NAMESPACE-RELEASE. It is handed to weftd's user, so as a guard against
  # slips its last part must contain "weft".
  hostPath: ""

ibacm:
  # Serves ibacm's socket to the node's other pods. Pods are then replaced only when deleted.
  enabled: false
  hostPath: /run/weft-ibacm

# Any other setting of docs/reference/settings.md, such as `sa: {depth: 8}`.
config:
  log:
    format: json

# The first two need the Prometheus operator, and the third Grafana's sidecar.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"

# How many pods an update replaces at a time. Those that are Pending or on a dead node count too.
maxUnavailable: 1
# At least 6 more than shutdown.timeout.
terminationGracePeriodSeconds: 30
resources:
  requests:
    cpu: 50m
    memory: 128Mi
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
    effect: NoSchedule
priorityClassName: ""
podLabels: {}
podAnnotations: {}
