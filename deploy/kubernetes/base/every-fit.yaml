apiVersion: batch/v1
kind: CronJob
metadata: {name: any}
spec:
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 72000 # a stuck fit must not block the next night's
      backoffLimit: 2 # a retry resumes
      podFailurePolicy:
        rules:
          - action: FailJob # held back: a retry would only say the same
            onExitCodes: {operator: In, values: [3]}
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
      template:
        metadata:
          labels: {app.kubernetes.io/component: fit}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: eigenfold
              envFrom:
                - configMapRef: {name: eigenfold}
                - configMapRef: {name: eigenfold-dask}
                - secretRef: {name: eigenfold-writer}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: dask, mountPath: /run/secrets/dask, readOnly: true}
          volumes:
            - {name: tmp, emptyDir: {}}
            - {name: dask, secret: {secretName: eigenfold-dask}}
