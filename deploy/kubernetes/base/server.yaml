apiVersion: apps/v1
kind: Deployment
metadata: {name: eigenfold-server}
spec: # the autoscaler sets the replicas
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      terminationGracePeriodSeconds: 35 # more than the linger and the grace together
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: eigenfold
          image: eigenfold
          command:
            - eigenfold
            - serve
            - $(STORE)
            - --wait
            - --listen=0.0.0.0:50051
            - --metrics=0.0.0.0:9090
            - --token-file=/run/secrets/token/token
            - --threads=2
            - --poll-seconds=10
            - --linger-seconds=5
            - --grace-seconds=20
          args: [--allow-insecure]
          envFrom:
            - configMapRef: {name: eigenfold}
            - secretRef: {name: eigenfold-reader}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          # Probes send no token, and the health service asks for none.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            failureThreshold: 1800 # it may be waiting for the first fit
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe: # not gRPC: a flooded server sheds health checks, and must not be killed for it
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: # the current model and three earlier ones, of up to 512 MB each
            requests: {cpu: "1", memory: 1536Mi, ephemeral-storage: 3Gi}
            limits: {memory: 3Gi}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/token, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: eigenfold-token}}
---
apiVersion: v1
kind: Service
metadata: {name: eigenfold}
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: eigenfold-server}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: eigenfold-server}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: eigenfold-server}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: server}
