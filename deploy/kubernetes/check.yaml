# The gate that rollout.sh runs first. It is no init container of the worker: one run that cannot
# move would then keep every restarted worker from starting.
apiVersion: batch/v1
kind: Job
metadata:
  name: perdure-check
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 900
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Or the Service perdure-api would set PERDURE_API_PORT, to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: check
          image: perdure-app
          args: [check, app.py]
          envFrom:
            - configMapRef: {name: perdure}
            - secretRef: {name: perdure}
            - secretRef: {name: perdure-worker, optional: true}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
