apiVersion: 1
providers:
  - { name: whyserve, type: file, options: { path: /etc/grafana/dashboards } }
