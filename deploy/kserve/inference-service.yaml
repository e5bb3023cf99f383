# TF-Serving predicts, and whyserve explains. Set your image and your model's URI, in both places.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: sentiment
spec:
  predictor:
    model:
      modelFormat: { name: tensorflow }
      # Holds the version directories and whyserve.toml.
      storageUri: s3://my-bucket/models/sentiment
  explainer:
    minReplicas: 1
    containerConcurrency: 16
    annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8601" }
    enableServiceLinks: false
    containers:
      # KServe appends --model_name, --predictor_host, --http_port and --workers.
      - name: kserve-container
        image: registry.example.com/whyserve:0.1.0
        env:
          - { name: STORAGE_URI, value: s3://my-bucket/models/sentiment }
          # Like the predictor, the explainer relies on the cluster's gateway and network policy for access control.
          - { name: WHYSERVE_ALLOW_UNAUTHENTICATED, value: "true" }
          # The names under which it is called. Replace example.com with your ingress domain.
          - name: WHYSERVE_HTTP_HOSTS
            value: sentiment-explainer,sentiment-explainer.default,*.svc,*.svc.cluster.local,*.example.com
        ports:
          - { containerPort: 8080, protocol: TCP }
        readinessProbe:
          httpGet: { path: /v2/health/ready, port: 8080 }
        livenessProbe:
          httpGet: { path: /v2/health/live, port: 8080 }
          initialDelaySeconds: 300
          timeoutSeconds: 5
        resources:
          # KServe's default limit, 2 GiB, is too low for a large model.
          requests: { cpu: "1", memory: 2Gi }
          limits: { cpu: "2", memory: 4Gi }
