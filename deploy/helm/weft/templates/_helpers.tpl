{{- define "weft.name" -}}
{{ contains "weft" .Release.Name | ternary .Release.Name (printf "%s-weft" .Release.Name) | replace "." "-" }}
{{- end }}

{{- define "weft.selector" -}}
app.kubernetes.io/name: weft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the chart's context as `root`, and may take a `suffix` for the name, and `labels`. */}}
{{- define "weft.metadata" -}}
name: {{ list (include "weft.name" .root) .suffix | compact | join "-" }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "weft.selector" .root | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "weft.image" -}}
{{ required "set image.repository to where you pushed what `make image` built" .Values.image.repository }}:
{{- .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "weft.serviceHost" -}}
{{ include "weft.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* The state's folder on the node, or nothing if the state is in an emptyDir. */}}
{{- define "weft.stateHostPath" -}}
{{- $state := .Values.state }}
{{- if or (eq $state.volume "hostPath") (and (eq $state.volume "auto") (ne .Values.mode "sockets")) }}
{{- $state.hostPath | default (printf "/var/lib/weft-%s-%s" .Release.Namespace .Release.Name) }}
{{- end }}
{{- end }}

{{/*
The pods' affinity as JSON, or nothing. NVIDIA's network operator sets this label while it replaces a node's
drivers, and its drain leaves DaemonSets alone. NotIn also matches a node without the label. A node needs to
match only one term, so each of the user's terms gets the rule.
*/}}
{{- define "weft.affinity" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- if ne .Values.mode "sockets" }}
{{- $rule := dict "key" "network.nvidia.com/operator.mofed.wait" "operator" "NotIn" "values" (list "true") }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $node := $affinity.nodeAffinity | default dict }}
{{- $terms := (get $node $required | default dict).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $rule) }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set $node $required (dict "nodeSelectorTerms" $terms)) }}
{{- end }}
{{- with $affinity }}{{ toJson . }}{{ end }}
{{- end }}

{{/*
Fails where `lookup` finds nothing, not even an empty list, since each rendering would then make new
keys. Takes the chart's context as `root`, and the `value` that names a Secret instead.
*/}}
{{- define "weft.requireCluster" -}}
{{- if not (lookup "v1" "Secret" .root.Release.Namespace "") }}
{{- fail (printf "this rendering cannot see the cluster, as under Argo CD, `helm template` or --dry-run=client, so it would make new keys each time: create the Secret once, and set %s (see docs/kubernetes.md)" .value) }}
{{- end }}
{{- end }}

{{/* What the schema cannot say, or not clearly. */}}
{{- define "weft.validate" -}}
{{- $values := .Values }}
{{- if ne (eq $values.mode "secondary") (not (empty $values.rdma.networks)) }}
{{- fail "mode=secondary needs rdma.networks, and no other mode takes them" }}
{{- end }}
{{- if ne 3 (values $values.ports | toStrings | uniq | len) }}
{{- fail "the three ports must differ" }}
{{- end }}
{{- if and $values.ibacm.enabled (eq $values.ibacm.hostPath (include "weft.stateHostPath" .)) }}
{{- fail "ibacm.hostPath is shared with other pods, so it cannot be state.hostPath" }}
{{- end }}
{{- /* Pod Security would let the DaemonSet in, and then silently refuse each of its pods. */}}
{{- $namespace := lookup "v1" "Namespace" "" .Release.Namespace }}
{{- $level := dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "privileged" $namespace }}
{{- $usesNode := or (ne $values.mode "sockets") $values.ibacm.enabled (include "weft.stateHostPath" .) }}
{{- if or (and $usesNode (ne $level "privileged")) (and (eq (int $values.user) 0) (eq $level "restricted")) }}
{{- fail (printf "the namespace %s enforces Pod Security %q, which would refuse these pods: label it pod-security.kubernetes.io/enforce=privileged, or use mode=sockets without a hostPath or root" .Release.Namespace $level) }}
{{- end }}
{{- end }}
