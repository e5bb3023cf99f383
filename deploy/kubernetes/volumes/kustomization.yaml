# The model root is the existing claim `models`, shared with TF-Serving. The store is a new shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, state.yaml]
images:
  - { name: whyserve, newName: registry.example.com/whyserve }
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: whyserve }
      spec:
        template:
          spec:
            containers:
              - name: whyserve
                volumeMounts:
                  - { name: models, mountPath: /models, readOnly: true }
                  - { name: state, mountPath: /state }
            volumes:
              - { name: models, persistentVolumeClaim: { claimName: models, readOnly: true } }
              - { name: state, persistentVolumeClaim: { claimName: whyserve-state } }
