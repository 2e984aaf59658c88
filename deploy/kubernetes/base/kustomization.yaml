# The server speaks plain gRPC here, for a mesh that encrypts. Without one, apply ../tls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, dask.yaml, fits.yaml, network.yaml]

images:
  - name: eigenfold
    newName: CHANGE-ME/eigenfold
    newTag: 0.1.0

configMapGenerator:
  - name: eigenfold
    literals:
      - INPUT=s3://CHANGE-ME/rows.zarr
      - STORE=s3://CHANGE-ME/store
  - name: eigenfold-dask
    envs: [dask.env]

labels:
  - pairs: {app.kubernetes.io/name: eigenfold}
    includeSelectors: true

patches:
  - {path: every-deployment.yaml, target: {kind: Deployment}}
  - {path: every-fit.yaml, target: {kind: CronJob}}
