#!/bin/sh
# Waits for Temporal, and makes the namespace if it is missing. Workers add the search attributes.
set -eu
namespace=${TEMPORAL_NAMESPACE:-default}

for _ in $(seq 120); do
    if temporal operator namespace describe --namespace "$namespace" >/dev/null 2>&1; then
        exit 0
    fi
    # A closed run can be read and rolled back for this long.
    temporal operator namespace create --namespace "$namespace" --retention 720h || sleep 1
done
echo "Temporal did not make namespace '$namespace'. See \`docker compose logs temporal\`." >&2
exit 1
