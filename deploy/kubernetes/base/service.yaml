# Headless, so that the name resolves to every ready pod and a client spreads its calls over them.
# A cluster IP would tie all calls of a connection to one pod.
apiVersion: v1
kind: Service
metadata:
  name: whyserve
spec:
  clusterIP: None
  ports:
    - { name: grpc, port: 8600, targetPort: grpc }
    - { name: metrics, port: 8601, targetPort: metrics }
    - { name: https, port: 8603, targetPort: https }
