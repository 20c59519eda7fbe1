# Goes in /etc/grafana/provisioning/datasources, unless Grafana has a Prometheus already.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: weft-prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      # The scrape interval, from which Grafana works out its interval for rates.
      timeInterval: 15s
