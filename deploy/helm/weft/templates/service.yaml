apiVersion: v1
kind: Service
metadata:
  {{- include "weft.metadata" (dict "root" .) | nindent 2 }}
spec:
  clusterIP: None
  # A sick pod must stay in the mesh, to be blamed.
  publishNotReadyAddresses: true
  selector:
    {{- include "weft.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}}
    - {name: messaging, port: {{ .Values.ports.messaging }}}
    - {name: messaging-udp, port: {{ .Values.ports.messaging }}, protocol: UDP}
