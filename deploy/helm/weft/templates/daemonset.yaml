{{- include "weft.validate" . }}
{{- $name := include "weft.name" . }}
{{- $hasRdma := ne .Values.mode "sockets" }}
{{- $statePath := include "weft.stateHostPath" . }}
{{- $ports := .Values.ports }}
{{- $user := int .Values.user }}
{{- $jobs := .Values.jobs | default dict }}
{{- $seesJobs := and $hasRdma $jobs.enabled }}
{{- $hasTracer := and $seesJobs $jobs.tracer }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "weft.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "weft.selector" . | nindent 6 }}
  updateStrategy:
    {{- if .Values.ibacm.enabled }}
    # ibacm's clients never reconnect, so a pod is replaced between jobs, by hand.
    type: OnDelete
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "weft.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: weftd
        checksum/config: {{ include "weft.config" . | sha256sum | quote }}
        {{- with .Values.rdma.networks }}
        k8s.v1.cni.cncf.io/networks: {{ join "," . | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      # A service's variables could be taken for WEFT_* settings.
      enableServiceLinks: false
      {{- if eq .Values.mode "host" }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if $seesJobs }}
      # The kernel names a queue pair's owner only to a process that can see it.
      hostPID: true
      {{- end }}
      {{- $nodes := dict "kubernetes.io/os" "linux" }}
      {{- if and $hasRdma .Values.rdma.nodeLabel }}
      {{- $_ := set $nodes .Values.rdma.nodeLabel "true" }}
      {{- end }}
      nodeSelector:
        {{- merge $nodes (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with include "weft.affinity" . }}
      affinity: {{ . }}
      {{- end }}
      {{- range $field := list "tolerations" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: {{ ne $user 0 }}
        runAsUser: {{ $user }}
        runAsGroup: {{ $user }}
        fsGroup: {{ $user }}
        {{- with .Values.supplementalGroups }}
        supplementalGroups: {{ toJson . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- if or $statePath .Values.ibacm.enabled }}
      # The kubelet makes a hostPath for root, and fsGroup does not apply to it.
      initContainers:
        - name: own-folders
          image: {{ include "weft.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              # Not recursive: with CHOWN alone, root cannot read a private folder such as lost+found.
              own() {
                chown 0 "$1"; chmod "$2" "$1"
                for file in "$1"/* "$1"; do [ "$file" = "$1/*" ] || chown -h {{ $user }}:{{ $user }} "$file"; done
              }
              {{- if $statePath }}
              own /var/lib/weft 700
              {{- end }}
              {{- if .Values.ibacm.enabled }}
              own /run/weft-ibacm 755
              {{- end }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources: {{ .Values.resources | default dict | toJson }}
          volumeMounts:
            {{- if $statePath }}
            - {name: state, mountPath: /var/lib/weft}
            {{- end }}
            {{- if .Values.ibacm.enabled }}
            - {name: ibacm, mountPath: /run/weft-ibacm}
            {{- end }}
      {{- end }}
      containers:
        - name: weftd
          image: {{ include "weft.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if $hasRdma }}
          # Without this, a user other than root would lose IPC_LOCK as weftd starts.
          command: [setpriv-ipc-lock, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, weftd]
          {{- else }}
          command: [weftd]
          {{- end }}
          args: [--config=/etc/weft/weftd.toml]
          # Unlike arguments, these also reach a `weftd --check` under `kubectl exec`.
          env:
            - name: WEFT_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Only the pod's own address is served, and no other that its node or networks have.
            # weftd takes an address of either IP version in brackets.
            - name: WEFT_HTTP_LISTEN
              value: "[$(POD_IP)]:{{ $ports.http }}"
            - name: WEFT_MESSAGING_LISTEN
              value: "[$(POD_IP)]:{{ $ports.messaging }}"
            - name: WEFT_GRPC_LISTEN
              value: "[$(POD_IP)]:{{ $ports.grpc }},127.0.0.1:{{ $ports.grpc }},unix:/run/weft/weftd.sock"
          ports:
            - {name: grpc, containerPort: {{ $ports.grpc }}}
            - {name: messaging, containerPort: {{ $ports.messaging }}}
            - {name: messaging-udp, containerPort: {{ $ports.messaging }}, protocol: UDP}
            - {name: http, containerPort: {{ $ports.http }}}
          # weftd gives its parts 5 s to answer, and then names the one that is stuck.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 6
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 6
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 6
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if $hasRdma }}
              add: [IPC_LOCK]
              {{- end }}
          {{- $resources := .Values.resources | default dict | deepCopy }}
          {{- if $hasRdma }}
          {{- $_ := merge $resources (dict "limits" (dict .Values.rdma.resource .Values.rdma.count)) }}
          {{- end }}
          resources: {{ toJson $resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: files, mountPath: /etc/weft, readOnly: true}
            - {name: state, mountPath: /var/lib/weft}
            - {name: tmp, mountPath: /tmp}
            # Not /run/weft: weftd wants a folder of its own for its socket, and makes it.
            - {name: run, mountPath: /run}
            {{- if .Values.ibacm.enabled }}
            - {name: ibacm, mountPath: /run/weft-ibacm}
            {{- end }}
            {{- if $seesJobs }}
            # Its links are named for the pods. The logs that they point to are not mounted.
            - {name: containers, mountPath: /var/log/containers, readOnly: true}
            {{- end }}
            {{- if $hasTracer }}
            - {name: tracer, mountPath: /run/weft-tracer, readOnly: true}
        - name: tracer
          image: {{ include "weft.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [weft-tracer]
          # Only root keeps a container's capabilities. weftd reads the socket through their group.
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # It drops the last as it starts, unless the kernel refuses kprobes without it.
            capabilities: {drop: [ALL], add: [BPF, PERFMON, SYS_ADMIN]}
          resources: {{ $jobs.tracerResources | default dict | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tracer, mountPath: /run/weft-tracer}
            {{- end }}
      volumes:
        - name: files
          projected:
            # 0440: root owns the files, and weftd reads them through fsGroup.
            defaultMode: 288
            sources:
              - configMap:
                  name: {{ $name }}
                  items: [{key: weftd.toml, path: weftd.toml}]
              - secret:
                  name: {{ .Values.tls.existingSecret | default (print $name "-tls") | quote }}
                  items:
                    - {key: tls.crt, path: tls/tls.crt}
                    - {key: tls.key, path: tls/tls.key}
                    - {key: ca.crt, path: tls/ca.crt}
              - secret:
                  name: {{ .Values.clusterKey.existingSecret | default (print $name "-cluster-key") | quote }}
                  items: [{key: cluster.key, path: key/cluster.key}]
        - name: state
          {{- if $statePath }}
          hostPath: {path: {{ quote $statePath }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        - {name: run, emptyDir: {}}
        {{- if $seesJobs }}
        - name: containers
          hostPath: {path: /var/log/containers, type: DirectoryOrCreate}
        {{- end }}
        {{- if $hasTracer }}
        - {name: tracer, emptyDir: {}}
        {{- end }}
        {{- if .Values.ibacm.enabled }}
        - name: ibacm
          hostPath: {path: {{ quote .Values.ibacm.hostPath }}, type: DirectoryOrCreate}
        {{- end }}
