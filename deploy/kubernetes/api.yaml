apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-api
spec:
  replicas: 2
  # No old pod stops until a new one has been ready for a while.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perdure-api}
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      # Or the Service perdure-api would set PERDURE_API_PORT, to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: api
          image: perdure-app
          args: [api, app.py]
          envFrom:
            - configMapRef: {name: perdure}
            - secretRef: {name: perdure}
            - secretRef: {name: perdure-api}
          env:
            - {name: PERDURE_API_HOST, value: 0.0.0.0}
            - {name: PERDURE_API_PORT, value: "8000"}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 5
          # It goes on answering while the Service learns that it is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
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
  name: perdure-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-api}
---
apiVersion: v1
kind: Service
metadata:
  name: perdure-api
spec:
  selector: {app.kubernetes.io/name: perdure-api}
  ports:
    - {name: http, port: 80, targetPort: http}
