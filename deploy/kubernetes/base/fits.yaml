apiVersion: batch/v1
kind: CronJob
metadata: {name: eigenfold-refit}
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  jobTemplate:
    spec:
      template:
        spec:
          containers:
            - name: eigenfold
              image: eigenfold
              command: [eigenfold, refit, $(STORE), $(INPUT)]
              args: [--scheduler, "tls://eigenfold-scheduler:8786", --keep, "7"]
---
# Never scheduled. It makes the first version: kubectl create job first-fit --from=cronjob/eigenfold-fit
apiVersion: batch/v1
kind: CronJob
metadata: {name: eigenfold-fit}
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    spec:
      template:
        spec:
          containers:
            - name: eigenfold
              image: eigenfold
              command: [eigenfold, fit, $(INPUT), $(STORE)]
              args: [--scheduler, "tls://eigenfold-scheduler:8786", --method, diffusion, --components, "16"]
