# A Dask cluster, a nightly re-fit and a server on one machine. See docs/deployment.md.
name: eigenfold

x-container: &container
  image: eigenfold:local
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

x-cluster: &cluster
  <<: *container
  env_file: kubernetes/base/dask.env
  networks: [cluster]
  secrets:
    - {source: dask.crt, target: /run/secrets/dask/dask.crt}
    - {source: dask.key, target: /run/secrets/dask/dask.key}

x-fitting: &fitting
  <<: *cluster
  volumes:
    - store:/store
    # The folder and not the array, so that an array swapped in by renaming is seen.
    - type: bind
      source: ${DATA:?set DATA to the folder that holds the Zarr input}
      target: /data
      read_only: true
      bind: {create_host_path: false}

services:
  scheduler:
    <<: *cluster
    command: >-
      dask scheduler --protocol tls --host 0.0.0.0 --port 8786
      --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *fitting
    command: >-
      dask worker tls://scheduler:8786 --host 0.0.0.0 --no-nanny --death-timeout 120
      --nthreads ${WORKER_THREADS:-2} --memory-limit ${WORKER_MEMORY:-4GB}
      --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    deploy:
      replicas: ${WORKERS:-2}

  fit: # the first version: docker compose run --rm fit
    <<: *fitting
    command: eigenfold fit /data/${INPUT:-rows.zarr} /store --scheduler tls://scheduler:8786 ${FIT_FLAGS:-}
    depends_on: [worker]
    profiles: [fit]
    restart: "no"

  refit:
    <<: *fitting
    command: eigenfold refit /store --scheduler tls://scheduler:8786 --every ${EVERY:-24h} --keep 7
    depends_on: [worker]

  server:
    <<: *container
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: >-
      eigenfold serve /store --wait --listen 0.0.0.0:50051 --metrics 0.0.0.0:9090
      --tls-cert /run/secrets/server/server.crt --tls-key /run/secrets/server/server.key
      --token-file /run/secrets/token/token
    volumes: [store:/store:ro]
    secrets:
      - {source: server.crt, target: /run/secrets/server/server.crt}
      - {source: server.key, target: /run/secrets/server/server.key}
      - {source: token, target: /run/secrets/token/token}
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:9090'); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
      interval: 10s
      start_period: 1m
    stop_grace_period: 30s

networks:
  cluster: {internal: true}

volumes:
  store:

secrets:
  dask.crt: {file: secrets/dask.crt}
  dask.key: {file: secrets/dask.key}
  server.crt: {file: secrets/server.crt}
  server.key: {file: secrets/server.key}
  token: {file: secrets/token}
