#!/bin/sh
# Creates the namespace and Perdure's search attributes, unless they exist.
set -eu
namespace=${TEMPORAL_NAMESPACE:-default}

# A new server, and then a new namespace, take a few seconds to become usable.
for _ in $(seq 60); do
    temporal operator namespace describe --namespace "$namespace" >/dev/null 2>&1 ||
        temporal operator namespace create --namespace "$namespace" --retention 30d || true
    if temporal operator search-attribute create --namespace "$namespace" \
        --name PerdureAgent --type Keyword --name PerdureStatus --type Keyword; then
        exit 0
    fi
    sleep 2
done
echo "Could not set up namespace $namespace. See the log of the Temporal server." >&2
exit 1
