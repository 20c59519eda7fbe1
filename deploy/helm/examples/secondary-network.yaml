# Values for pods that have an SR-IOV function on a secondary network, and a listener on it.
mode: secondary
rdma:
  resource: mellanox.com/mlnx_sriov_rdma
  networks: [roce@net1]
config:
  listeners:
    storage: {interface: net1, port: 7471, policy: manual}
