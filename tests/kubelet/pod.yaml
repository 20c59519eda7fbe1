# A job's pod, which runs one of the node's own programs. `run` fills in the words in capitals.
apiVersion: v1
kind: Pod
metadata: {namespace: ml, name: $NAME}
spec:
  nodeSelector: {kubernetes.io/hostname: $NODE}
  hostNetwork: true
  restartPolicy: Never
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/lab:1
      command: [sh, -c, "exec $COMMAND"]
      securityContext: {runAsUser: 4000}
      resources:
        # A program that polls would otherwise starve weftd of the guest's one processor.
        limits: {rdma/hca_shared_devices_a: 1, cpu: 100m}
        requests: {cpu: 1m}
      volumeMounts:
        - {name: usr, mountPath: /usr, readOnly: true}
        - {name: providers, mountPath: /etc/libibverbs.d, readOnly: true}
  volumes:
    - {name: usr, hostPath: {path: /usr}}
    - {name: providers, hostPath: {path: /etc/libibverbs.d}}
