apiVersion: apps/v1
kind: Deployment
metadata: {name: eigenfold-scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate} # two schedulers would split the workers
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
    spec:
      containers:
        - name: eigenfold
          image: eigenfold
          command: [dask, scheduler]
          args:
            - --protocol=tls
            - --host=0.0.0.0
            - --port=8786
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          envFrom:
            - configMapRef: {name: eigenfold-dask}
          ports:
            - {name: dask, containerPort: 8786}
          readinessProbe:
            tcpSocket: {port: dask}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: dask, mountPath: /run/secrets/dask, readOnly: true}
      volumes:
        - {name: dask, secret: {secretName: eigenfold-dask}}
---
apiVersion: v1
kind: Service
metadata: {name: eigenfold-scheduler}
spec:
  selector: {app.kubernetes.io/component: scheduler}
  ports:
    - {name: tls, port: 8786, targetPort: dask}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: eigenfold-worker}
spec:
  replicas: 4
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: eigenfold
          image: eigenfold
          command: [dask, worker, "tls://eigenfold-scheduler:8786"]
          args:
            - --host=$(POD_IP)
            - --worker-port=8788
            - --nthreads=$(THREADS)
            - --memory-limit=$(MEMORY)
            - --no-nanny
            - --death-timeout=120
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
            - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
          envFrom:
            - configMapRef: {name: eigenfold-dask}
            - secretRef: {name: eigenfold-writer}
          ports:
            - {name: dask, containerPort: 8788}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: dask, mountPath: /run/secrets/dask, readOnly: true}
      volumes:
        - {name: dask, secret: {secretName: eigenfold-dask}}
