apiVersion: apps/v1
kind: Deployment
metadata: {name: eigenfold-server}
spec:
  template:
    spec:
      containers:
        - name: eigenfold
          args:
            - --tls-cert=/run/secrets/server/tls.crt
            - --tls-key=/run/secrets/server/tls.key
          # Kubernetes' gRPC probes speak no TLS. /ready reports the same state over HTTP.
          startupProbe: {grpc: null, httpGet: {path: /ready, port: metrics}}
          readinessProbe: {grpc: null, httpGet: {path: /ready, port: metrics}}
          volumeMounts:
            - {name: server, mountPath: /run/secrets/server, readOnly: true}
      volumes:
        - {name: server, secret: {secretName: eigenfold-server}}
