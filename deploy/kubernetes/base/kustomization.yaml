# Apply ../volumes or ../s3, which say where the models and the store are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: { app.kubernetes.io/name: whyserve }
    includeSelectors: true
configMapGenerator:
  - name: whyserve
    literals:
      - WHYSERVE_HTTP_PORT=8603
      - WHYSERVE_TLS_CERT=/etc/whyserve/tls/tls.crt
      - WHYSERVE_TLS_KEY=/etc/whyserve/tls/tls.key
      - WHYSERVE_ACCESS_FILE=/etc/whyserve/access/access.toml
      # Clients look the service up again when they reconnect, and so find new replicas.
      - WHYSERVE_MAX_CONNECTION_SECONDS=60
