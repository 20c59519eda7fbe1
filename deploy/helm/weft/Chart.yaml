apiVersion: v2
name: weft
description: An observable control plane for RDMA fabrics, with one weftd on each node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
keywords: [rdma, infiniband, roce]
