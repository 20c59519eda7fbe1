# Goes in /etc/grafana/provisioning/dashboards.
apiVersion: 1
providers:
  - name: weft
    type: file
    folder: weft
    options:
      path: /var/lib/grafana/dashboards/weft
