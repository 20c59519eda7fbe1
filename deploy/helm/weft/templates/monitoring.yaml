{{- /* files/ holds links to the repository's dashboards/, which `helm package` follows. */}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "weft.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "weft.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      # The dashboards and the alerts call a node by its `instance`.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # With the pod's name, each new pod would start new series, and hide a port that has gone.
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "weft.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/rules.yml" | required "files/rules.yml is missing" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/grafana/*.json" }}
{{- $suffix := base $path | trimPrefix "weft-" | trimSuffix ".json" | print "dashboard-" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weft.metadata" (dict "root" $ "suffix" $suffix "labels" $.Values.dashboards.labels) | nindent 2 }}
data:
  {{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
