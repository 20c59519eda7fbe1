# Values for a cluster that NVIDIA's network operator has set up from its own examples.
rdma:
  resource: rdma/rdma_shared_device_a
  nodeLabel: feature.node.kubernetes.io/pci-15b3.present
