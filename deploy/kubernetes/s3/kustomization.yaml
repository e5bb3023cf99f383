# The model root and the store are in a bucket. The secret whyserve-s3 holds WHYSERVE_STORAGE_OPTIONS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: whyserve, newName: registry.example.com/whyserve }
configMapGenerator:
  - name: whyserve
    behavior: merge
    literals:
      - WHYSERVE_MODELS=s3://my-bucket/models
      - WHYSERVE_STATE=s3://my-bucket/whyserve
      - WHYSERVE_POLL_SECONDS=15
      - AWS_EC2_METADATA_DISABLED=true
patches:
  - target: { kind: Deployment, name: whyserve }
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: { secretRef: { name: whyserve-s3 } }
