# weftd never calls the Kubernetes API. This is only a name for admission policies to refer to.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "weft.metadata" (dict "root" .) | nindent 2 }}
automountServiceAccountToken: false
