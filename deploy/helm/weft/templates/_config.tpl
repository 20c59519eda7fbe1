{{/* A `table` as TOML's dotted keys, each after `prefix`. toToml can write 8 as 8.0. */}}
{{- define "weft.toml" -}}
{{- range $name, $value := .table }}
{{- $key := print $.prefix (regexMatch "^[\\w-]+$" $name | ternary $name (toJson $name)) }}
{{- if kindIs "map" $value }}
{{- include "weft.toml" (dict "table" $value "prefix" (print $key ".")) }}
{{- else if not (kindIs "invalid" $value) }}
{{- printf "%s = %s\n" $key (toJson $value) }}
{{- end }}
{{- end }}
{{- end }}

{{/* weftd.toml. What differs between pods is in the DaemonSet's variables. */}}
{{- define "weft.config" -}}
{{- $access := dict }}
{{- range $client, $permissions := .Values.clients }}
{{- range $permissions }}
{{- $_ := set $access . (append (get $access . | default list) (print "cert:" $client)) }}
{{- end }}
{{- end }}
{{- $tls := dict "cert_file" "/etc/weft/tls/tls.crt" "key_file" "/etc/weft/tls/tls.key" "client_ca_file" "/etc/weft/tls/ca.crt" }}
{{- $own := dict
  "state_dir" "/var/lib/weft"
  "access" $access
  "grpc" (dict "tls" $tls)
  "http" (dict "status_page" .Values.statusPage)
  "messaging" (dict "key_file" "/etc/weft/key/cluster.key") }}
{{- if .Values.mesh }}
{{- $_ := set $own "mesh" (dict "peers_dns" (include "weft.serviceHost" .)) }}
{{- end }}
{{- /* sysfs shows a pod its node's devices, even those that it cannot open. */}}
{{- if eq .Values.mode "sockets" }}
{{- $_ := set $own "ports" (dict "ignore" "all") }}
{{- end }}
{{- if .Values.ibacm.enabled }}
{{- $_ := set $own "acm" (dict "socket" "/run/weft-ibacm/ibacm-unix.sock") }}
{{- end }}
{{- $ours := include "weft.toml" (dict "table" $own "prefix" "") }}
{{- $theirs := include "weft.toml" (dict "table" (.Values.config | default dict) "prefix" "") }}
{{- $taken := concat (regexFindAll "(?m)^\\S+" $ours -1) (list "name" "grpc.listen" "http.listen" "messaging.listen") }}
{{- range regexFindAll "(?m)^\\S+" $theirs -1 }}
{{- if has . $taken }}
{{- fail (printf "config.%s is set by the chart, from its other values" .) }}
{{- end }}
{{- end }}
{{- print $ours $theirs }}
{{- end }}
