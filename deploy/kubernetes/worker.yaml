apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-worker
spec:
  replicas: 2
  # No old pod stops until a new one has been ready for a while.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perdure-worker}
    spec:
      # PERDURE_GRACEFUL_TIMEOUT for running steps, and the rest for the last telemetry.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      # Or the Service perdure-api would set PERDURE_API_PORT, to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: worker
          image: perdure-app
          args: [worker, app.py]
          envFrom:
            - configMapRef: {name: perdure}
            - secretRef: {name: perdure}
            - secretRef: {name: perdure-worker, optional: true}
          env:
            - {name: PERDURE_HEALTH_HOST, value: 0.0.0.0}
            - {name: PERDURE_HEALTH_PORT, value: "8081"}
            - {name: PERDURE_GRACEFUL_TIMEOUT, value: "25"}
            - {name: PERDURE_LOG_FORMAT, value: json}
          ports:
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
          # Five minutes, since an async node may block the event loop and still finish.
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 10
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: perdure-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-worker}
