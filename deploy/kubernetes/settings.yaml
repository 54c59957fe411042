# What is not secret. The Secrets `perdure`, `perdure-api` and `perdure-worker` hold the rest.
apiVersion: v1
kind: ConfigMap
metadata:
  name: perdure
data:
  TEMPORAL_ADDRESS: temporal-frontend.temporal:7233
  TEMPORAL_NAMESPACE: default
  # Remove this to run without telemetry.
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector.observability:4318
  # Where people reach the console, through your ingress.
  PERDURE_API_URL: https://perdure.example.com
