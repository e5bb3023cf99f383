apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: whyserve-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 50Gi }
