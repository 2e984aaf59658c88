apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: server.yaml
  - target: {kind: Service, name: eigenfold}
    patch: |
      - {op: replace, path: /spec/ports/0/appProtocol, value: tls}
