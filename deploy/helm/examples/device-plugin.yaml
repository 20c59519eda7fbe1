# A configuration for k8s-rdma-shared-dev-plugin that offers the chart's default resource,
# rdma/hca_shared_devices_a: every NVIDIA adapter of a node, shared by up to 64 pods.
# Other selectors are deviceIDs, drivers, ifNames and linkTypes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdma-devices
  namespace: kube-system
data:
  config.json: |
    {
      "configList": [
        {"resourceName": "hca_shared_devices_a", "rdmaHcaMax": 64, "selectors": {"vendors": ["15b3"]}}
      ]
    }
