apiVersion: apps/v1
kind: Deployment
metadata:
  name: whyserve
spec:
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8601" }
    spec:
      # A service called whyserve would otherwise set WHYSERVE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: whyserve }
      containers:
        - name: whyserve
          image: whyserve:0.1.0
          envFrom:
            - configMapRef: { name: whyserve }
          ports:
            - { name: grpc, containerPort: 8600 }
            - { name: metrics, containerPort: 8601 }
            - { name: health, containerPort: 8602 }
            - { name: https, containerPort: 8603 }
          # The kubelet speaks no TLS, hence the separate port. It opens once the models are loaded.
          startupProbe: { grpc: { port: 8602 }, periodSeconds: 5, failureThreshold: 120 }
          readinessProbe: { grpc: { port: 8602 }, periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2 }
          livenessProbe: { grpc: { port: 8602 }, periodSeconds: 20, timeoutSeconds: 5, failureThreshold: 15 }
          lifecycle:
            # Time for the pod to leave DNS before it stops taking calls.
            preStop: { exec: { command: [sleep, "10"] } }
          resources:
            # A worker and one audit of photos take 2.7 GiB (docs/deployment.md); calls need some more.
            requests: { cpu: "1", memory: 4Gi, ephemeral-storage: 2Gi }
            limits: { memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: tls, mountPath: /etc/whyserve/tls, readOnly: true }
            - { name: access, mountPath: /etc/whyserve/access, readOnly: true }
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: tls, secret: { secretName: whyserve-tls } }
        - { name: access, secret: { secretName: whyserve-access } }
