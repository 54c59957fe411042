#!/bin/sh
# Rolls IMAGE out to kubectl's current namespace, if every open run can move to its strategies.
set -eu

case "${1:-}" in
"" | *[!A-Za-z0-9._:/@-]*)
    echo "Usage: $0 IMAGE, where IMAGE is such as perdure-app:2" >&2
    exit 2
    ;;
esac
image=$1
here=$(dirname "$0")

apply() {
    sed "s|image: perdure-app\$|image: $image|" "$here/$1" | kubectl apply -f -
}

apply settings.yaml
kubectl delete job perdure-check --ignore-not-found
apply check.yaml

# `kubectl wait` cannot wait for either of two conditions. The Job's deadline bounds this loop.
while :; do
    verdict=$(kubectl get job perdure-check \
        -o 'jsonpath={.status.conditions[?(@.status=="True")].type}')
    case "$verdict" in
    *Complete* | *Failed*) break ;;
    *) sleep 2 ;;
    esac
done
kubectl logs job/perdure-check || true
case "$verdict" in
*Failed*)
    echo "\`perdure check\` did not pass, so $image was not rolled out." >&2
    exit 1
    ;;
esac

apply worker.yaml
kubectl rollout status deployment/perdure-worker
apply api.yaml
kubectl rollout status deployment/perdure-api
