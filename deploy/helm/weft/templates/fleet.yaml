{{- /* `helm upgrade --reuse-values` from a chart without weft-fleet has no such value. */}}
{{- $fleet := .Values.fleet | default dict }}
{{- if $fleet.enabled }}
{{- if not (and .Values.mesh (has "view" (get (.Values.clients | default dict) "fleet" | default list))) }}
{{- fail "fleet.enabled needs mesh, and a client named fleet that may view: add --set 'clients.fleet={view}'" }}
{{- end }}
{{- if and .Values.tls.existingSecret (not $fleet.clientSecret) }}
{{- fail "with tls.existingSecret, set fleet.clientSecret to a Secret with the certificate of the client fleet" }}
{{- end }}
{{- if and $fleet.existingClaim (gt (int $fleet.replicas) 1) }}
{{- fail "replicas cannot share a database: set fleet.replicas to 1, or leave out fleet.existingClaim" }}
{{- end }}
{{- $service := include "weft.name" . }}
{{- $name := print $service "-fleet" }}
{{- $metadata := include "weft.metadata" (dict "root" . "suffix" "fleet") }}
{{- /* The DaemonSet and the Service must not select these pods. */}}
{{- $selector := dict "app.kubernetes.io/name" "weft-fleet" "app.kubernetes.io/instance" .Release.Name }}
{{- $tls := dict "ca_file" "/etc/weft/tls/ca.crt" "cert_file" "/etc/weft/tls/tls.crt" "key_file" "/etc/weft/tls/tls.key" "server_name" (include "weft.serviceHost" .) }}
{{- $own := dict
  "state_dir" "/var/lib/weft/fleet"
  "nodes" (dict "tls" $tls)
  "kubernetes" (dict "service" $service "taint" $fleet.taint) }}
{{- $config := include "weft.toml" (dict "table" (mergeOverwrite $own ($fleet.config | default dict | deepCopy)) "prefix" "") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}

{{- $nodeVerbs := eq $fleet.taint "off" | ternary (list "get" "list") (list "get" "list" "patch") }}
{{- $roles := list
  (dict "kind" "ClusterRole" "rules" (list
    (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" $nodeVerbs)
    (dict "apiGroups" (list "") "resources" (list "nodes/status") "verbs" (list "patch"))))
  (dict "kind" "Role" "namespace" "default" "suffix" "-events" "rules" (list
    (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create"))))
  (dict "kind" "Role" "namespace" .Release.Namespace "rules" (list
    (dict "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices") "verbs" (list "list"))
    (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "create"))
    (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "resourceNames" (list $name) "verbs" (list "get" "update")))) }}
{{- range $roles }}
{{- $role := dict "name" (print $.Release.Namespace ":" $name (.suffix | default "")) }}
{{- with .namespace }}{{ $_ := set $role "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata: {{ toJson $role }}
rules: {{ toJson .rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata: {{ toJson $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ quote $role.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata | nindent 2 }}
data:
  weft-fleet.toml: {{ toJson $config }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: {{ int $fleet.replicas }}
  {{- if $fleet.existingClaim }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      serviceAccountName: {{ $name }}
      # A service's variables could be taken for WEFT_* settings.
      enableServiceLinks: false
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") ($fleet.nodeSelector | default dict) | toJson }}
      # It must be able to start on a node that it has tainted, to release that node.
      tolerations: {{ prepend ($fleet.tolerations | default list) (dict "key" "weft/network-fault" "operator" "Exists") | toJson }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weft-fleet
          image: {{ include "weft.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [weft-fleet, --config=/etc/weft/weft-fleet.toml]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: WEFT_HTTP_LISTEN, value: "[$(POD_IP)]:9462"}
            # For weftctl under `kubectl exec`.
            - {name: WEFT_SERVER, value: "unix:/var/lib/weft/fleet/fleet.sock"}
          ports:
            - {name: http, containerPort: 9462}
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
            capabilities: {drop: [ALL]}
          resources: {{ $fleet.resources | default dict | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: files, mountPath: /etc/weft, readOnly: true}
            - {name: state, mountPath: /var/lib/weft}
      volumes:
        - name: files
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ $name }}}
              - secret:
                  name: {{ $fleet.clientSecret | default (print $service "-client-fleet") | quote }}
                  items:
                    {{- range list "ca.crt" "tls.crt" "tls.key" }}
                    - {key: {{ . }}, path: tls/{{ . }}}
                    {{- end }}
        - name: state
          {{- with $fleet.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "weft.metadata" (dict "root" . "suffix" "fleet" "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  podMetricsEndpoints:
    - {port: http, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
{{- end }}
