apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: eigenfold-dask}
spec:
  podSelector: &cluster
    matchLabels: {app.kubernetes.io/name: eigenfold}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [scheduler, worker, fit]}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *cluster}]
      ports: [{port: dask}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: eigenfold-server}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: server}
  policyTypes: [Ingress]
  ingress:
    - from: # an expression, because kustomize adds its own labels to every matchLabels
        - podSelector:
            matchExpressions: [{key: eigenfold-client, operator: Exists}]
      ports: [{port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
