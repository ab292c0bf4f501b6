# One service for each kind of host. Start one by its name: `docker compose up cpu`.
name: lockstep

x-daemon: &daemon
  command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --kv-dir=/kv]
  environment: [HF_TOKEN, LOCKSTEP_API_KEY]
  # Without a key, only this machine may reach it.
  ports: ["127.0.0.1:${PORT:-8080}:8080"]
  volumes: ["models:/models", "kv:/kv"]
  # No image is published, so one of this name in a registry would be a stranger's.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # The image's 25 s of draining, and then the flush to /kv.
  stop_grace_period: 60s

x-build: &build
  context: ../..
  dockerfile: deploy/containers/Containerfile

x-nvidia: &nvidia
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

x-amd: &amd
  devices: [/dev/kfd, /dev/dri]
  # The host's number for the group that owns those devices: `stat -c %g /dev/kfd`.
  group_add: ["${RENDER_GROUP:-video}"]

services:
  cpu:
    <<: *daemon
    image: lockstep:cpu
    build: {<<: *build, args: {FLAVOR: cpu}}
    profiles: [cpu]
  cuda:
    <<: [*daemon, *nvidia]
    image: lockstep:cuda
    build: {<<: *build, args: {FLAVOR: cuda}}
    profiles: [cuda]
  rocm:
    <<: [*daemon, *amd]
    image: lockstep:rocm
    build: {<<: *build, args: {FLAVOR: rocm}}
    profiles: [rocm]
  mixed:
    <<: [*daemon, *nvidia, *amd]
    image: lockstep:mixed
    build: {<<: *build, args: {FLAVOR: mixed}}
    profiles: [mixed]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-dir=/kv
      - --worker=cuda:0,layers=auto
      - --worker=hip:0,layers=auto

volumes:
  models:
  kv:
