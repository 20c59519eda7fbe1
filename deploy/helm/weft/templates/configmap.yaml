apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weft.metadata" (dict "root" .) | nindent 2 }}
data:
  weftd.toml: |
    {{- include "weft.config" . | trim | nindent 4 }}
